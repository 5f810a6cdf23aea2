"""Tokens a second of a model with Qwen3-8B's sizes and random weights, in bf16 and after `fp8blk.convert`.

The decoder layers are transformers'. One is compiled and its code serves them all, and a whole step, from
token ids to logits, is one CUDA graph. Decoding is timed at one place: the last of `--context` positions.
"""

import argparse
import copy
import math
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AttentionInterface, Qwen3Config, Qwen3ForCausalLM

import fp8blk
from fp8blk._command.bench import operands, timing
from fp8blk._command.bench.contest import Contest, Entrant
from fp8blk._command.bench.results import Outcome

QWEN3_8B = {
    "vocab_size": 151936,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
}
ENTRANTS = ("bf16", "fp8", "fp8+fusion")

# Random layers amplify every rounding. Logits that have nothing in common are 1.41 apart.
_TOLERANCE = 0.7


def _attention(module: Any, q: Tensor, k: Tensor, v: Tensor, mask: None, scaling: float, **_: Any) -> Any:
    """FlashAttention without a mask, as in a server. transformers' own copies K and V for each query head."""
    batch, heads, length, width = q.shape
    if length == 1:
        out = F.scaled_dot_product_attention(q.reshape(batch, k.shape[1], -1, width), k, v, scale=scaling)
        return out.reshape(batch, 1, heads, width), None
    out = F.scaled_dot_product_attention(q, k, v, scale=scaling, is_causal=True, enable_gqa=True)
    return out.transpose(1, 2), None


AttentionInterface.register("unmasked", _attention)


class _Cache:
    """One layer's keys and values."""

    def __init__(self, keys: Tensor, values: Tensor, positions: Tensor) -> None:
        self.keys, self.values, self.positions = keys, values, positions

    def update(self, keys: Tensor, values: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
        self.keys[:, :, self.positions] = keys
        self.values[:, :, self.positions] = values
        return self.keys, self.values


def _make_model(sizes: dict[str, int]) -> Any:
    with torch.device(operands.DEVICE):
        config = Qwen3Config(**sizes, attn_implementation="unmasked")
        model = Qwen3ForCausalLM._from_config(config, dtype=torch.bfloat16)
    for layer in model.model.layers:
        layer.self_attn.layer_idx = 0  # compiled code depends on it, and each layer has its own cache
    return model.eval().requires_grad_(False)


def _run_layer(layer: Any, x: Tensor, cache: _Cache, rotation: tuple[Tensor, Tensor]) -> Any:
    return layer.forward(x, None, None, cache, False, rotation)


def _run_fused_layer(layer: Any, x: Tensor, cache: _Cache, rotation: tuple[Tensor, Tensor]) -> Any:
    """The same again: the compiler keeps its code by function, whatever passes made it."""
    return layer.forward(x, None, None, cache, False, rotation)


def _contest(models: dict[str, Any], names: Sequence[str], batch: int, length: int, context: int) -> Contest:
    bf16, device = models["bf16"], operands.DEVICE
    tokens = torch.randint(bf16.config.vocab_size, (batch, length), device=device)
    positions = torch.arange(context - length, context, device=device)
    shape = (batch, bf16.config.num_key_value_heads, context, bf16.config.head_dim)
    random = partial(operands.random_activations, *shape)
    caches = [_Cache(random(), random(), positions) for _ in bf16.model.layers]
    rotation = bf16.model.rotary_emb(random(), positions[None])

    def step(model: Any, run_layer: Callable[..., Tensor]) -> Tensor:
        x = model.model.embed_tokens(tokens)
        for layer, cache in zip(model.model.layers, caches, strict=True):
            x = run_layer(layer, x, cache, rotation)
        return model.lm_head(model.model.norm(x[:, -1]))

    def entrant(name: str) -> Entrant:
        is_fused = name == "fp8+fusion"
        compiled = torch.compile(_run_fused_layer if is_fused else _run_layer, fullgraph=True, dynamic=False)

        def call(_: int) -> Tensor:
            fp8blk.enable_fusion(is_fused)
            return step(models[name.partition("+")[0]], compiled)

        return Entrant(name, "bf16" if name == "bf16" else "ours", call, error, _TOLERANCE)

    error = partial(operands.relative_error, step(bf16, _run_layer).float())
    return Contest([entrant(name) for name in names])


def _report(title: str, tokens: int, outcomes: Sequence[Outcome]) -> None:
    baseline = next((outcome.value for outcome in outcomes if outcome.name == "bf16"), None) or math.nan
    for outcome in outcomes:
        figures = ""
        if microseconds := outcome.value:
            figures = (
                f"{tokens / microseconds * 1e6:9.1f} tokens/s {microseconds / 1e3:8.3f} ms "
                f"{baseline / microseconds:5.2f}x, logits {outcome.error or 0:.3f} from eager bf16's"
            )
        print(f"{title:24}{outcome.name:12}{figures} {outcome.message}".rstrip(), flush=True)


@torch.no_grad()
def main(argv: Sequence[str] | None = None, sizes: dict[str, int] = QWEN3_8B) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.whole_model", description=__doc__)
    parser.add_argument("--batch", type=int, nargs="*", default=[1, 32], help="default: %(default)s")
    parser.add_argument("--context", type=int, default=512, help="default: %(default)s")
    parser.add_argument("--prefill", type=int, nargs="*", default=[2048], help="tokens; default: %(default)s")
    parser.add_argument("--entrants", nargs="+", choices=ENTRANTS, default=ENTRANTS)
    options = parser.parse_args(argv)
    if operands.DEVICE == "cuda" and not torch.cuda.is_available():
        parser.error("no CUDA GPU was found")

    torch.manual_seed(0)
    bf16 = _make_model(sizes)
    models = {"bf16": bf16, "fp8": fp8blk.convert(copy.deepcopy(bf16))}
    cases = [(f"decode, batch {batch}", batch, 1, options.context) for batch in options.batch]
    cases += [(f"prefill, {length} tokens", 1, length, length) for length in options.prefill]
    all_right = True
    for title, batch, length, context in cases:
        torch.compiler.reset()
        outcomes = timing.race(
            _contest(models, options.entrants, batch, length, context), graph_microseconds=1
        )
        _report(title, batch * length, outcomes)
        all_right &= all(outcome.status == "ok" for outcome in outcomes)
        if not timing.gpu_is_usable():
            break
    return 0 if all_right else 1


if __name__ == "__main__":
    sys.exit(main())
