"""Defines `torch.ops.fp8blk`: each op's schema, with its checks, its kernel in Python and its fake."""

import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from .. import _checks, _config, _fakes, _library
from .._backends import composed, in_place
from .._backends.choice import kernel_of
from .._backends.reference import quantizers, swizzle, weight_tools
from . import expectations
from .aotinductor import refuse_misread_dtype
from .no_gradient import refuse_gradient


@dataclass(frozen=True)
class _Op:
    """The callables take the schema's arguments by name, but the checks do not get `options`."""

    schema: str
    check: Callable[..., None]
    kernel: Callable[..., Any]
    fake: Callable[..., Any]
    check_values: Callable[..., None] = lambda **_: None
    has_cuda_kernel: bool = True


# csrc/ops reads the arguments by position.
_SCALE_KEYWORDS = 'str scale_format="fp32", str scale_layout="tma", float eps=1e-10'
_OPERANDS = "Tensor a, Tensor a_scales, Tensor w, Tensor w_scales"
_PRODUCT_KEYWORDS = "int[] block_size=[128, 128], ScalarType out_dtype=bfloat16, int options=-1"
_WEIGHT = "Tensor q, Tensor scales, int[] block_size=[128, 128]"
_INTO = f"Tensor(a!) out, {_OPERANDS}"
_INTO_KEYWORDS = "int[] block_size=[128, 128], int options=-1"
_OPS = (
    _Op(
        f"quantize(Tensor x, int group_size=128, *, {_SCALE_KEYWORDS}) -> (Tensor, Tensor)",
        _checks.quantize,
        kernel_of("quantize"),
        _fakes.quantize,
    ),
    _Op(
        "dequantize(Tensor q, Tensor scales, int group_size=128, *, ScalarType dtype=bfloat16) -> Tensor",
        _checks.dequantize,
        kernel_of("dequantize"),
        _fakes.dequantize,
    ),
    _Op(
        f"silu_mul_quantize(Tensor x, int group_size=128, *, Tensor? masked_m=None, {_SCALE_KEYWORDS})"
        " -> (Tensor, Tensor)",
        _checks.silu_mul_quantize,
        kernel_of("silu_mul_quantize"),
        _fakes.silu_mul_quantize,
        _checks.counts_in_capacity,
    ),
    _Op(
        "rms_norm_quantize(Tensor x, Tensor weight, Tensor? residual=None, *, float norm_eps=1e-6,"
        f" int group_size=128, {_SCALE_KEYWORDS}) -> (Tensor, Tensor, Tensor)",
        _checks.rms_norm_quantize,
        kernel_of("rms_norm_quantize"),
        _fakes.rms_norm_quantize,
    ),
    _Op(
        'quantize_weight(Tensor w, int[] block_size=[128, 128], *, str scale_format="fp32")'
        " -> (Tensor, Tensor)",
        _checks.quantize_weight,
        kernel_of("quantize_weight"),
        _fakes.quantize_weight,
    ),
    _Op(
        "dequantize_weight(Tensor q, Tensor scales, int[] block_size=[128, 128], *,"
        " ScalarType dtype=bfloat16) -> Tensor",
        _checks.dequantize_weight,
        kernel_of("dequantize_weight"),
        _fakes.dequantize,
    ),
    _Op(
        "pack_ue8m0(Tensor scales) -> Tensor",
        _checks.pack_ue8m0,
        kernel_of("pack_ue8m0"),
        _fakes.pack_ue8m0,
        _checks.powers_of_two,
    ),
    _Op(
        "unpack_ue8m0(Tensor packed, int groups) -> Tensor",
        _checks.unpack_ue8m0,
        kernel_of("unpack_ue8m0"),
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
        kernel_of("gemm"),
        _fakes.product,
    ),
    _Op(
        f"gemm_silu_mul_quantize({_OPERANDS}, Tensor? bias=None, *, int[] block_size=[128, 128],"
        ' ScalarType product_dtype=bfloat16, str scale_format="fp32", str scale_layout="tma", int options=-1)'
        " -> (Tensor, Tensor)",
        _checks.gemm_silu_mul_quantize,
        composed.gemm_silu_mul_quantize,
        _fakes.gemm_silu_mul_quantize,
    ),
    _Op(
        f"bmm({_OPERANDS}, Tensor? bias=None, *, {_PRODUCT_KEYWORDS}) -> Tensor",
        _checks.bmm,
        kernel_of("bmm"),
        _fakes.product,
    ),
    _Op(
        "linear(Tensor x, Tensor w, Tensor w_scales, Tensor? bias=None, *, int[] block_size=[128, 128],"
        ' str scale_format="fp32", Tensor? input_scale=None, int options=-1) -> Tensor',
        _checks.linear,
        kernel_of("linear"),
        _fakes.linear,
    ),
    _Op(
        f"grouped_gemm({_OPERANDS}, Tensor offsets, *, {_PRODUCT_KEYWORDS}) -> Tensor",
        _checks.grouped_gemm,
        kernel_of("grouped_gemm"),
        _fakes.product,
        _checks.offsets_in_order,
    ),
    _Op(
        f"masked_gemm({_OPERANDS}, Tensor masked_m, *, SymInt? expected_m=None, {_PRODUCT_KEYWORDS})"
        " -> Tensor",
        _checks.masked_gemm,
        kernel_of("masked_gemm"),
        _fakes.product,
        _checks.counts_in_capacity,
    ),
    _Op(
        "moe(Tensor x, Tensor w13, Tensor w13_scales, Tensor w2, Tensor w2_scales, Tensor topk_ids,"
        ' Tensor topk_weights, *, int[] block_size=[128, 128], str activation="silu",'
        " float routed_scaling_factor=1.0, bool apply_router_weight_on_input=False, bool combine=True,"
        " int options=-1) -> Tensor",
        _checks.moe,
        kernel_of("moe"),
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
    # For hosts whose products write into the caller's tensor.
    _Op(
        f"_gemm_into({_INTO}, *, {_INTO_KEYWORDS}) -> ()",
        _checks.gemm_into,
        in_place.gemm_into,
        _fakes.nothing,
    ),
    _Op(
        f"_bmm_into({_INTO}, *, {_INTO_KEYWORDS}) -> ()",
        _checks.bmm_into,
        in_place.bmm_into,
        _fakes.nothing,
    ),
    _Op(
        f"_masked_gemm_into({_INTO}, Tensor masked_m, SymInt expected_m, *, {_INTO_KEYWORDS}) -> ()",
        _checks.masked_gemm_into,
        in_place.masked_gemm_into,
        _fakes.nothing,
        _checks.counts_in_capacity,
    ),
    _Op(
        f"_padded_gemm_into({_INTO}, Tensor layout, int? alignment, bool zero_padding, SymInt? expected_m, *,"
        f" {_INTO_KEYWORDS}) -> ()",
        _checks.padded_gemm_into,
        in_place.padded_gemm_into,
        _fakes.nothing,
        _checks.layout_in_range,
    ),
)

_fragment = torch.library.Library("fp8blk", "FRAGMENT")


def defaults_of(overload: Any) -> dict[str, Any]:
    """Each argument's default, in order. A schema gives a dtype's as a number."""
    return {
        argument.name: torch.bfloat16 if argument.name.endswith("dtype") else argument.default_value
        for argument in overload._schema.arguments
    }


def _register(op: _Op) -> None:
    name = _fragment.define(op.schema, tags=(torch.Tag.pt2_compliant_tag,))
    overload = getattr(torch.ops.fp8blk, name).default
    defaults = defaults_of(overload)  # the dispatcher leaves out arguments that have their default
    result_count = len(overload._schema.returns)

    def check(args: tuple[Any, ...], kwargs: dict[str, Any], values: bool) -> dict[str, Any]:
        """The arguments by name."""
        arguments = defaults | dict(zip(defaults, args, strict=False)) | kwargs
        operands = dict(arguments)
        expectations.one_device(operands)
        _checks.options(operands.pop("options", _config.AMBIENT))
        op.check(**operands)
        if values:
            op.check_values(**operands)
        return arguments

    def checked(kernel: Callable[..., Any], values: bool) -> Callable[..., Any]:
        def run(*args: Any, **kwargs: Any) -> Any:
            try:
                return kernel(**check(args, kwargs, values))
            except expectations.Refusal as reason:
                raise RuntimeError(f"fp8blk.{name}: {reason}") from None

        return run

    kernel = checked(op.kernel, values=True)

    def fake(**arguments: Any) -> Any:
        if "ScalarType" in op.schema:
            refuse_misread_dtype()
        return op.fake(**arguments)

    def refusal(*args: Any, **kwargs: Any) -> str:
        try:
            check(args, kwargs, values=True)
        except expectations.Refusal as reason:
            return f"fp8blk.{name}: {reason}"
        return ""

    def message_and_results(*args: Any, **kwargs: Any) -> Any:
        message, results = None, (None,) * result_count
        try:
            given = kernel(*args, **kwargs)
            results = (given,) if result_count == 1 else given
        except Exception as error:  # csrc/ops/boxing.h raises it again
            is_ours = str(error).startswith("fp8blk.")
            words = str(error) if is_ours else f"fp8blk.{name}: its backend failed\n{traceback.format_exc()}"
            message = torch.frombuffer(bytearray(words.encode(errors="replace")), dtype=torch.uint8)
        return (message, *results) if result_count else message

    def autograd(*args: Any, **kwargs: Any) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            results = overload(*args, **kwargs)
        tensors = (value for value in (*args, *kwargs.values()) if isinstance(value, torch.Tensor))
        return refuse_gradient(name, results, *tensors)

    def define_for_library(prefix: str, returns: str, function: Callable[..., Any]) -> None:
        private_name = _fragment.define(f"{prefix}{op.schema.partition(' -> ')[0]} -> {returns}")
        _fragment.impl(private_name, function, "CompositeExplicitAutograd")
        _fragment.impl(private_name, torch.library.fallthrough_kernel, "Autograd")

    _fragment.impl(name, kernel, "CPU" if op.has_cuda_kernel else "CompositeExplicitAutograd")
    torch.library.register_fake(overload, checked(fake, values=False), lib=_fragment)
    _fragment.impl(name, autograd if result_count else torch.library.fallthrough_kernel, "Autograd")
    if op.has_cuda_kernel:
        # No Python may run before a launch. On CUDA it is the public functions that refuse gradients.
        _fragment.impl(name, torch.library.fallthrough_kernel, "AutogradCUDA")
        # csrc/ops/boxing.h calls these two.
        define_for_library("_refusal_", "str", refusal)
        define_for_library("_backend_", f"(Tensor?{', Tensor?' * result_count})", message_and_results)
        if not _library.IS_BUILT:
            _fragment.impl(name, kernel, "CUDA")


for _op in _OPS:
    _register(_op)
if _library.IS_BUILT:
    _library.load_kernels(_config.DEFAULT)

ops = torch.ops.fp8blk
