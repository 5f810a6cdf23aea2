"""A short suite that holds a backend on a device to the reference on the CPU.

`fp8blk check` prints it, and the library runs it before it trusts kernels that have never been run. Between
them its products reach each of the sm100 kernels.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from . import _library, _scales
from ._backends.choice import LIBRARY_BACKENDS
from ._backends.gpu import architecture
from ._config import config

_N, _K, _EXPERTS = 192, 384, 3
# Relative errors of the worst row. A sum may round to the next bf16 value, which is up to 2**-7 away.
# Where an op quantizes what it has computed, a sum's last bit can change a
# scale, and with it how the whole group rounds: FP8's own error, 0.04, can then show in a row.
_EXACT, _ROUNDED, _REQUANTIZED = 0.0, 1e-2, 0.1


@dataclass(frozen=True)
class Case:
    op: str
    detail: str
    arguments: Callable[["_Operands"], dict[str, Any]]
    tolerance: float = _ROUNDED
    pair: int = 0
    """Which codes and scales to compare, if the op gives several."""
    needs_hopper: bool = False
    """Whether other GPUs have no native kernel for it."""

    @property
    def name(self) -> str:
        return f"{self.op} {self.detail}".strip("_ ")


class _Operands:
    """Random values on the CPU, which leave torch's own generator alone."""

    def __init__(self) -> None:
        self._generator = torch.Generator("cpu").manual_seed(0)

    def floats(self, *shape: int) -> Tensor:
        values = torch.randn(shape, generator=self._generator, dtype=torch.float32, device="cpu")
        return values.bfloat16()

    def quantized(self, name: str, shape: tuple[int, ...], block: tuple[int, int]) -> dict[str, Tensor]:
        """Neighbouring scales differ, so that one in the wrong place shows."""
        scales = self.floats(*_scales.weight_shape(shape, block, packed=False)).float().exp() / 16
        return {name: self.floats(*shape).to(torch.float8_e4m3fn), f"{name}_scales": scales}

    def product(
        self, rows: tuple[int, ...], weights: tuple[int, ...], block: tuple[int, int] = (128, 128)
    ) -> dict[str, Any]:
        a, w = self.quantized("a", (*rows, _K), (1, block[1])), self.quantized("w", (*weights, _K), block)
        return a | w | {"block_size": block}


def _integers(*values: Any) -> Tensor:
    return torch.tensor(values, dtype=torch.int32, device="cpu")


def _gemm(m: int, block: tuple[int, int], make: _Operands) -> dict[str, Any]:
    return make.product((m,), (_N,), block) | {"bias": make.floats(_N)}


def _mxfp8(make: _Operands) -> dict[str, Any]:
    call = make.product((130,), (_N,), (1, 32))
    return call | {name: _scales.to_exponents(call[name]).byte() for name in ("a_scales", "w_scales")}


def _linear(m: int, make: _Operands) -> dict[str, Any]:
    return {"x": make.floats(m, _K)} | make.quantized("w", (_N, _K), (128, 128))


def _moe(tokens: int, make: _Operands) -> dict[str, Any]:
    return (
        make.quantized("w13", (_EXPERTS, 256, _K), (128, 128))
        | make.quantized("w2", (_EXPERTS, _K, 128), (128, 128))
        | {
            "x": make.floats(tokens, _K),
            "topk_ids": make.floats(tokens, _EXPERTS).float().topk(2).indices.int(),
            "topk_weights": make.floats(tokens, 2).float().softmax(-1),
        }
    )


def _mxfp4(m: int, make: _Operands) -> dict[str, Any]:
    codes = make.floats(_N, _K // 2).view(torch.int16).byte()
    exponents = (make.floats(_N, _K // 32) + 124).byte()
    return {"x": make.floats(m, _K), "w": codes, "w_scales": exponents, "block_size": (1, 32)}


def _tokens_both_ways(make: _Operands) -> dict[str, Any]:
    flags = {"by_rows": True, "by_columns": True, "scale_format": "fp32"}
    return {"x": make.floats(200, _K), "index": None, "offsets": None} | flags


def _weight_both_ways(make: _Operands) -> dict[str, Any]:
    return {"w": make.floats(256, _K), "plain": True, "scale_format": "fp32"}


def _swiglu_gradient(make: _Operands) -> dict[str, Any]:
    tensors = {"h": make.floats(70, 256), "grad": make.floats(70, 128), "factors": make.floats(70).float()}
    swiglu = {"limit": None, "alpha": 1.0, "beta": 0.0}
    return tensors | swiglu | {"offsets": _integers(3, 70), "by_columns": True, "scale_format": "fp32"}


def _weight_gradient(make: _Operands) -> dict[str, Any]:
    call = make.quantized("a", (4, _N, 128), (1, 128)) | make.quantized("b", (4, _K, 128), (1, 128))
    return {name: tensor.squeeze(2) for name, tensor in call.items()} | {"offsets": _integers(3, 200)}


_STACK = (_EXPERTS, _N)
CASES = (
    Case("quantize", "", lambda make: {"x": make.floats(70, _K)}, _EXACT),
    Case("quantize_weight", "", lambda make: {"w": make.floats(256, _K)}, _EXACT),
    Case("silu_mul_quantize", "", lambda make: {"x": make.floats(70, 2 * _K)}, _REQUANTIZED),
    Case(
        "rms_norm_quantize",
        "",
        lambda make: {"x": make.floats(70, _K), "weight": make.floats(_K), "residual": make.floats(70, _K)},
        _REQUANTIZED,
    ),
    *(Case("gemm", f"{m} rows", partial(_gemm, m, (128, 128))) for m in (1, 100, 250)),
    *(Case("gemm", f"blocks of {block}", partial(_gemm, 70, block)) for block in ((1, 128), (1, 32))),
    Case("gemm", "MXFP8", _mxfp8),
    *(Case("linear", f"{m} rows", partial(_linear, m)) for m in (5, 300)),
    Case("bmm", "", lambda make: make.product((40, _EXPERTS), _STACK)),
    Case("grouped_gemm", "", lambda make: make.product((200,), _STACK) | {"offsets": _integers(3, 3, 200)}),
    Case(
        "masked_gemm",
        "",
        lambda make: make.product((_EXPERTS, 40), _STACK) | {"masked_m": _integers(40, 0, 17)},
    ),
    Case("gemm_silu_mul_quantize", "", lambda make: make.product((70,), (256,)), _REQUANTIZED),
    *(Case("moe", f"{tokens} tokens", partial(_moe, tokens), _REQUANTIZED) for tokens in (4, 200)),
    Case("route", "", lambda make: {"logits": make.floats(70, 16), "top_k": 4}),
    *(
        Case("linear", f"MXFP4, {m} rows", partial(_mxfp4, m), _REQUANTIZED, needs_hopper=True)
        for m in (5, 300)
    ),
    Case("_quantize_both", "by rows", _tokens_both_ways, _EXACT),
    Case("_quantize_both", "by columns", _tokens_both_ways, _EXACT, pair=1),
    Case("_quantize_weight_both", "", _weight_both_ways, _EXACT, pair=1),
    Case("_swiglu_gradient", "", _swiglu_gradient, _REQUANTIZED),
    Case("_weight_gradient", "", _weight_gradient, needs_hopper=True),
)


def _specified_values(case: Case, call: dict[str, Any], backend: str, device: torch.device) -> Tensor:
    placed = {name: value.to(device) if isinstance(value, Tensor) else value for name, value in call.items()}
    with config(backend, batch_invariant=False, num_sms=None), _library.checking():
        results = getattr(torch.ops.fp8blk, case.op).default(**placed)
    if isinstance(results, Tensor):
        values = results.cpu().double()
    else:  # codes and their scales, or experts' ids and their weights
        codes, scales = (result.cpu().double() for result in results[2 * case.pair :][:2])
        if codes.dim() > scales.dim():
            codes, scales = codes.flatten(0, 1), scales.reshape(-1, 1)
        rows, columns = (size // blocks for size, blocks in zip(codes.shape, scales.shape, strict=True))
        values = codes * scales.repeat_interleave(rows, 0).repeat_interleave(columns, 1)
    if "masked_m" in call:
        values = values[torch.arange(values.shape[1], device="cpu") < call["masked_m"][:, None]]
    return values.flatten(0, -2)


def error_of(case: Case, backend: str, device: torch.device) -> float:
    """The worst row's, relative to that row. It is NaN if the backend gave one."""
    with torch.no_grad(), torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
        call = case.arguments(_Operands())
        expected = _specified_values(case, call, "reference", torch.device("cpu"))
        got = _specified_values(case, call, backend, device)
        return float(((got - expected).norm(dim=1) / expected.norm(dim=1)).max())


def cases_for(backend: str, device: torch.device) -> list[Case]:
    has_all = backend not in LIBRARY_BACKENDS or architecture(device) == "sm90"
    return [case for case in CASES if has_all or not case.needs_hopper]


def mismatches(backend: str, device: torch.device) -> Iterator[str]:
    for case in cases_for(backend, device):
        if not (error := error_of(case, backend, device)) <= case.tolerance:
            yield f"{case.name} is off by {error:.1e}"
