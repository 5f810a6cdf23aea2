"""`fp8blk.hosts.deep_gemm` beside the op that does the same work, which stands as its floor.

For the experts, shapes are E x N x K and M is an expert's mean rows. The contiguous layout pads each expert
to 128 rows, while `grouped_gemm` gets only the live ones.
"""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

import fp8blk
from fp8blk._command.bench import operands
from fp8blk._command.bench.contest import Case, Contest, Entrant, label
from fp8blk._command.bench.timing import race
from fp8blk.hosts import deep_gemm

from ..mixture import rotating_experts
from . import Selection
from .experts import ALIGNMENT
from .host import race_on_host


def cases(selection: Selection) -> Iterator[Case]:
    for shape in selection.shapes([(2112, 7168), (7168, 2048)]):
        for m in selection.m((16, 4096)):
            yield Case("dense", label(shape), m, "all", partial(_dense, m, *shape), race)
        yield Case("host dense", label(shape), 16, "all", partial(_dense, 16, *shape), race_on_host)
    for shape in selection.shapes([(32, 7168, 2048), (128, 1536, 2048)]):
        for op, contest in (("masked", _masked), ("contiguous", _contiguous)):
            for mean in selection.m((32, 256)):
                yield Case(op, label(shape), mean, f"{mean} rows", partial(contest, mean, *shape), race)


def _contest(
    weights: list[operands.Weight],
    own_op: Callable[..., Tensor],
    own_rows: Tensor | slice,
    drop_in: Callable[..., None],
    d: Tensor,
    live: Tensor | slice,
) -> Contest:
    """The op's result, which the other suites check, is the reference."""
    pairs = [(w.codes, w.scales) for w in weights]
    expected = own_op(*pairs[-1])[own_rows].float()

    def into_d(index: int) -> Tensor:
        drop_in(pairs[index], d)
        return d

    def error(rows: Tensor | slice, out: Tensor) -> float:
        return operands.relative_error(expected, out[rows])

    entrants = [
        Entrant("drop-in", "ours", into_d, partial(error, live), operands.SAME_CODES),
        Entrant("op", "floor", lambda i: own_op(*pairs[i]), partial(error, own_rows), operands.SAME_CODES),
    ]
    codes = weights[0].codes
    return Contest(entrants, len(weights), codes.numel(), flops=2 * expected.numel() * codes.shape[-1])


def _dense(m: int, n: int, k: int) -> Contest:
    a = operands.quantize(operands.random_activations(m, k))
    drop_in = partial(deep_gemm.fp8_gemm_nt, a)
    d, every_row = operands.random_activations(m, n), slice(None)
    return _contest(
        operands.rotating_weights(n, k), partial(fp8blk.gemm, *a), every_row, drop_in, d, every_row
    )


def _routed_tokens(mean: int, experts: int, k: int) -> tuple[Tensor, Tensor, Tensor]:
    """Tokens `[E, capacity, K]`, each expert's count, and which rows are live."""
    x = operands.random_activations(experts, operands.round_up(mean + mean // 2, ALIGNMENT), k)
    counts = torch.randint(mean // 2, mean + mean // 2 + 1, (experts,), dtype=torch.int32, device=x.device)
    return x, counts, torch.arange(x.shape[1], device=x.device) < counts[:, None]


def _masked(mean: int, experts: int, n: int, k: int) -> Contest:
    x, counts, live = _routed_tokens(mean, experts, k)
    a, d = operands.quantize(x), x.new_empty((*live.shape, n))
    own_op = partial(fp8blk.masked_gemm, *a, masked_m=counts, expected_m=mean)
    drop_in = partial(deep_gemm.m_grouped_fp8_gemm_nt_masked, a, masked_m=counts, expected_m=mean)
    return _contest(rotating_experts(experts, n, k), own_op, live, drop_in, d, live)


def _contiguous(mean: int, experts: int, n: int, k: int) -> Contest:
    x, counts, live = _routed_tokens(mean, experts, k)
    kept = live[:, ::ALIGNMENT].repeat_interleave(ALIGNMENT, dim=1)
    ids = torch.arange(experts, device=x.device)[:, None].where(live, -1)[kept].int()
    own_op = partial(fp8blk.grouped_gemm, *operands.quantize(x[live]), offsets=counts.cumsum(0).int())
    drop_in = partial(
        deep_gemm.m_grouped_fp8_gemm_nt_contiguous, operands.quantize(x[kept]), grouped_layout=ids
    )
    weights, d = rotating_experts(experts, n, k), x.new_empty((len(ids), n))
    return _contest(weights, own_op, slice(None), drop_in, d, ids >= 0)
