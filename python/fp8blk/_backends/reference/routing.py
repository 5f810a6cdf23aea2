"""From a router's logits to each token's experts. Nothing here waits for the GPU."""

import torch
from torch import Tensor

_LEAST_SUM = torch.finfo(torch.float32).tiny


def _scores(logits: Tensor, scoring: str) -> Tensor:
    # In float64, where it does not show that torch rounds a tensor's last few values differently.
    wide = logits.double()
    if scoring == "softmax":
        return wide.softmax(-1).float()
    return (wide.sigmoid() if scoring == "sigmoid" else torch.nn.functional.softplus(wide).sqrt()).float()


def _best_first(values: Tensor) -> Tensor:
    # On CUDA a sort goes by bits, so that signs would tell NaNs apart, and zeros too.
    plain = torch.where(values.isnan(), torch.nan, values + 0.0)
    return plain.argsort(dim=-1, descending=True, stable=True)


def route(
    logits: Tensor,
    top_k: int,
    scoring: str,
    renormalize: bool,
    bias: Tensor | None,
    groups: int | None,
    top_groups: int | None,
    is_padding: Tensor | None,
) -> tuple[Tensor, Tensor]:
    scores = _scores(logits, scoring)
    # Without a bias the logits have the scores' order, and no ties that rounding made.
    merits = logits.float() if bias is None else scores + bias.float()
    order = _best_first(merits)
    if groups is not None:
        size = logits.shape[1] // groups
        grouped = merits.unflatten(1, (groups, size))
        leaders = grouped.gather(2, _best_first(grouped)[..., : 1 if bias is None else 2])
        best_groups = _best_first(leaders.sum(2))[:, :top_groups]
        is_out = logits.new_ones((len(logits), groups), dtype=torch.int32).scatter_(1, best_groups, 0)
        order = order.gather(1, is_out.gather(1, order // size).argsort(dim=1, stable=True))
    ids = order[:, :top_k]
    weights = scores.gather(1, ids)
    if renormalize:
        weights = weights / weights.sum(1, keepdim=True, dtype=torch.float64).float().clamp_min(_LEAST_SUM)
    if is_padding is not None:
        ids, weights = ids.masked_fill(is_padding[:, None], -1), weights.masked_fill(is_padding[:, None], 0)
    return ids.to(torch.int32, memory_format=torch.contiguous_format), weights


def local_ids(ids: Tensor, expert_map: Tensor | None) -> Tensor:
    """Each id's entry in `expert_map`, or -1 if it has none."""
    if expert_map is None:
        return ids
    is_listed = (ids >= 0) & (ids < len(expert_map))
    return torch.nn.functional.pad(expert_map, (0, 1), value=-1)[torch.where(is_listed, ids, -1)]
