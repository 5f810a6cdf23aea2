"""Defines `torch.ops.fp8blk`: each op's schema, with its checks, its CPU kernel and its fake."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from . import _checks, _expectations, _fakes, _library, _scales
from ._no_gradient import refuse_gradient
from ._reference import experts, fused_quantizers, products, quantizers, swizzle, weight_tools


@dataclass(frozen=True)
class _Op:
    """The callables take the schema's arguments by name, except `options`."""

    schema: str
    check: Callable[..., None]
    reference: Callable[..., Any]
    fake: Callable[..., Any]
    check_values: Callable[..., None] = lambda **_: None
    has_cuda_kernel: bool = True


# csrc/ops reads the arguments by position.
_SCALE_KEYWORDS = 'str scale_format="fp32", str scale_layout="tma", float eps=1e-10'
_OPERANDS = "Tensor a, Tensor a_scales, Tensor w, Tensor w_scales"
_PRODUCT_KEYWORDS = "int[] block_size=[128, 128], ScalarType out_dtype=bfloat16, int options=-1"
_WEIGHT = "Tensor q, Tensor scales, int[] block_size=[128, 128]"
_OPS = (
    _Op(
        f"quantize(Tensor x, int group_size=128, *, {_SCALE_KEYWORDS}) -> (Tensor, Tensor)",
        _checks.quantize,
        quantizers.quantize,
        _fakes.quantize,
    ),
    _Op(
        "dequantize(Tensor q, Tensor scales, int group_size=128, *, ScalarType dtype=bfloat16) -> Tensor",
        _checks.dequantize,
        quantizers.dequantize,
        _fakes.dequantize,
    ),
    _Op(
        f"silu_mul_quantize(Tensor x, int group_size=128, *, Tensor? masked_m=None, {_SCALE_KEYWORDS})"
        " -> (Tensor, Tensor)",
        _checks.silu_mul_quantize,
        fused_quantizers.silu_mul_quantize,
        _fakes.silu_mul_quantize,
        _checks.counts_in_capacity,
    ),
    _Op(
        "rms_norm_quantize(Tensor x, Tensor weight, Tensor? residual=None, *, float norm_eps=1e-6,"
        f" int group_size=128, {_SCALE_KEYWORDS}) -> (Tensor, Tensor, Tensor)",
        _checks.rms_norm_quantize,
        fused_quantizers.rms_norm_quantize,
        _fakes.rms_norm_quantize,
    ),
    _Op(
        'quantize_weight(Tensor w, int[] block_size=[128, 128], *, str scale_format="fp32")'
        " -> (Tensor, Tensor)",
        _checks.quantize_weight,
        quantizers.quantize_weight,
        _fakes.quantize_weight,
    ),
    _Op(
        "dequantize_weight(Tensor q, Tensor scales, int[] block_size=[128, 128], *,"
        " ScalarType dtype=bfloat16) -> Tensor",
        _checks.dequantize_weight,
        quantizers.dequantize_weight,
        _fakes.dequantize,
    ),
    _Op(
        "pack_ue8m0(Tensor scales) -> Tensor",
        _checks.pack_ue8m0,
        quantizers.pack_ue8m0,
        _fakes.pack_ue8m0,
        _checks.powers_of_two,
    ),
    _Op(
        "unpack_ue8m0(Tensor packed, int groups) -> Tensor",
        _checks.unpack_ue8m0,
        _scales.unpack,
        _fakes.unpack_ue8m0,
    ),
    _Op(
        "tma_layout(Tensor scales) -> Tensor",
        _checks.tma_layout,
        quantizers.tma_layout,
        _fakes.tma_layout,
        has_cuda_kernel=False,
    ),
    _Op(
        f"gemm({_OPERANDS}, Tensor? bias=None, *, {_PRODUCT_KEYWORDS}) -> Tensor",
        _checks.gemm,
        products.gemm,
        _fakes.product,
    ),
    _Op(
        f"bmm({_OPERANDS}, Tensor? bias=None, *, {_PRODUCT_KEYWORDS}) -> Tensor",
        _checks.bmm,
        products.bmm,
        _fakes.product,
    ),
    _Op(
        "linear(Tensor x, Tensor w, Tensor w_scales, Tensor? bias=None, *, int[] block_size=[128, 128],"
        ' str scale_format="fp32", Tensor? input_scale=None, int options=-1) -> Tensor',
        _checks.linear,
        products.linear,
        _fakes.linear,
    ),
    _Op(
        f"grouped_gemm({_OPERANDS}, Tensor offsets, *, {_PRODUCT_KEYWORDS}) -> Tensor",
        _checks.grouped_gemm,
        experts.grouped_gemm,
        _fakes.product,
        _checks.offsets_in_order,
    ),
    _Op(
        f"masked_gemm({_OPERANDS}, Tensor masked_m, *, SymInt? expected_m=None, {_PRODUCT_KEYWORDS})"
        " -> Tensor",
        _checks.masked_gemm,
        experts.masked_gemm,
        _fakes.product,
        _checks.counts_in_capacity,
    ),
    _Op(
        "moe(Tensor x, Tensor w13, Tensor w13_scales, Tensor w2, Tensor w2_scales, Tensor topk_ids,"
        ' Tensor topk_weights, *, int[] block_size=[128, 128], str activation="silu",'
        " float routed_scaling_factor=1.0, bool apply_router_weight_on_input=False, bool combine=True,"
        " int options=-1) -> Tensor",
        _checks.moe,
        experts.moe,
        _fakes.moe,
    ),
    _Op(
        'requantize_weight(Tensor q, Tensor scales, int[] block_size, *, int[] to, str scale_format="fp32")'
        " -> (Tensor, Tensor)",
        _checks.requantize_weight,
        weight_tools.requantize_weight,
        _fakes.requantize_weight,
        has_cuda_kernel=False,
    ),
    _Op(
        f"requantize_weight_ue8m0({_WEIGHT}) -> (Tensor, Tensor)",
        _checks.quantized_weight,
        weight_tools.requantize_weight_ue8m0,
        _fakes.requantize_weight_ue8m0,
        has_cuda_kernel=False,
    ),
    _Op(
        "shard_weight(Tensor q, Tensor scales, *, int dim, int rank, int world_size,"
        " int[] block_size=[128, 128]) -> (Tensor, Tensor)",
        _checks.shard_weight,
        weight_tools.shard_weight,
        _fakes.shard_weight,
        has_cuda_kernel=False,
    ),
    _Op(
        "to_fnuz(Tensor q, Tensor scales) -> (Tensor, Tensor)",
        _checks.to_fnuz,
        weight_tools.to_fnuz,
        _fakes.to_fnuz,
        has_cuda_kernel=False,
    ),
    _Op(
        "dequantize_mxfp4(Tensor blocks, Tensor scales, *, ScalarType dtype=bfloat16) -> Tensor",
        _checks.dequantize_mxfp4,
        weight_tools.dequantize_mxfp4,
        _fakes.dequantize_mxfp4,
        has_cuda_kernel=False,
    ),
    _Op(
        f"pack_weight_scales({_WEIGHT}) -> Tensor",
        _checks.quantized_weight,
        weight_tools.pack_weight_scales,
        _fakes.pack_weight_scales,
        _checks.powers_of_two,
        has_cuda_kernel=False,
    ),
    _Op(
        f"unpack_weight_scales({_WEIGHT}) -> Tensor",
        _checks.quantized_weight,
        weight_tools.unpack_weight_scales,
        _fakes.unpack_weight_scales,
        has_cuda_kernel=False,
    ),
    _Op(
        "swizzle_scales(Tensor scales) -> Tensor",
        _checks.swizzle_scales,
        swizzle.swizzle_scales,
        _fakes.swizzle_scales,
        has_cuda_kernel=False,
    ),
    _Op(
        "unswizzle_scales(Tensor swizzled, SymInt rows, int groups) -> Tensor",
        _checks.unswizzle_scales,
        swizzle.unswizzle_scales,
        _fakes.unswizzle_scales,
        has_cuda_kernel=False,
    ),
)

_fragment = torch.library.Library("fp8blk", "FRAGMENT")


def _register(op: _Op) -> None:
    name = _fragment.define(op.schema, tags=(torch.Tag.pt2_compliant_tag,))
    overload = getattr(torch.ops.fp8blk, name).default
    # The dispatcher leaves out arguments that have their default, and a schema gives a dtype's as a number.
    defaults: dict[str, Any] = {
        argument.name: torch.bfloat16 if argument.name.endswith("dtype") else argument.default_value
        for argument in overload._schema.arguments
    }

    def check(args: tuple[Any, ...], kwargs: dict[str, Any], values: bool) -> tuple[dict[str, Any], str]:
        """The arguments by name, and the first failed check's message or ""."""
        arguments = defaults | dict(zip(defaults, args, strict=False)) | kwargs
        try:
            _expectations.one_device(arguments)
            if "options" in arguments:
                _checks.options(arguments.pop("options"))
            op.check(**arguments)
            if values:
                op.check_values(**arguments)
        except _expectations.Refusal as reason:
            return arguments, f"fp8blk.{name}: {reason}"
        return arguments, ""

    def checked(kernel: Callable[..., Any], values: bool) -> Callable[..., Any]:
        def run(*args: Any, **kwargs: Any) -> Any:
            arguments, message = check(args, kwargs, values)
            if message:
                raise RuntimeError(message)
            return kernel(**arguments)

        return run

    def refusal(*args: Any, **kwargs: Any) -> str:
        return check(args, kwargs, values=True)[1]

    def autograd(*args: Any, **kwargs: Any) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            results = overload(*args, **kwargs)
        tensors = (value for value in (*args, *kwargs.values()) if isinstance(value, torch.Tensor))
        return refuse_gradient(name, results, *tensors)

    def missing_kernel(**_: object) -> None:
        raise RuntimeError(f"fp8blk.{name}: {_library.HOW_TO_BUILD}")

    reference_key = "CPU" if op.has_cuda_kernel else "CompositeExplicitAutograd"
    _fragment.impl(name, checked(op.reference, values=True), reference_key)
    torch.library.register_fake(overload, checked(op.fake, values=False), lib=_fragment)
    _fragment.impl(name, autograd, "Autograd")
    if op.has_cuda_kernel:
        # No Python may run before a launch. On CUDA it is the public functions that refuse gradients.
        _fragment.impl(name, torch.library.fallthrough_kernel, "AutogradCUDA")
        # csrc/ops calls this op for the words when one of its conditions fails.
        refusal_name = _fragment.define(f"_refusal_{op.schema.partition(' -> ')[0]} -> str")
        _fragment.impl(refusal_name, refusal, "CompositeExplicitAutograd")
        _fragment.impl(refusal_name, torch.library.fallthrough_kernel, "Autograd")
        if not _library.IS_BUILT:
            _fragment.impl(name, checked(missing_kernel, values=False), "CUDA")


for _op in _OPS:
    _register(_op)
if _library.IS_BUILT:
    _library.load_kernels()

ops = torch.ops.fp8blk
