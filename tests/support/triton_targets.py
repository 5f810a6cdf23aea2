"""Has the Triton backends compile for a GPU that is not there. Calls take meta tensors and launch nothing."""

from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from fp8blk._backends.interface import Options
from fp8blk._backends.triton import target
from fp8blk._ops.quantize import fake_quantize
from fp8blk._ops.registry import defaults_of
from fp8blk._ops.weights import fake_quantize_weight

# The compiler's name for each, its SMs, and the shared memory that a program can have.
GPUS = {
    "sm80": (GPUTarget("cuda", 80, 32), 108, 163 * 1024),
    "sm86": (GPUTarget("cuda", 86, 32), 84, 99 * 1024),
    "sm89": (GPUTarget("cuda", 89, 32), 142, 99 * 1024),
    "sm90": (GPUTarget("cuda", 90, 32), 132, 227 * 1024),
    "sm100": (GPUTarget("cuda", 100, 32), 148, 227 * 1024),
    "sm120": (GPUTarget("cuda", 120, 32), 170, 99 * 1024),
    "gfx942": (GPUTarget("hip", "gfx942", 64), 304, 64 * 1024),
}


@contextmanager
def compiling_for(gpu):
    """Gives a list, to which each launch adds its compiled kernel."""
    compiler_target, sms, shared_bytes = GPUS[gpu]
    properties = {"multiprocessor_count": sms, "max_shared_mem": shared_bytes}
    driver = SimpleNamespace(
        get_current_device=lambda: gpu,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: compiler_target,
        utils=SimpleNamespace(get_device_properties=lambda index: properties),
    )
    kernels, run = [], triton.JITFunction.run

    def compile_only(*args, **kwargs):
        kernels.append(run(*args, **kwargs | {"warmup": True}))

    target.target_of.cache_clear()
    with (
        mock.patch.object(triton.runtime.driver, "_active", driver),
        mock.patch.object(triton.JITFunction, "run", compile_only),
        mock.patch.object(target, "architecture", lambda device: gpu),
    ):
        yield kernels


def _values(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def call(
    backend,
    op,
    m,
    n=2112,
    k=7168,
    block_size=(128, 128),
    dtype=torch.bfloat16,
    packed=False,
    mxfp4=False,
    **options,
):
    """Calls one of a backend's kernels, with `m` rows for each weight."""
    scale_format, experts = "ue8m0" if packed else "fp32", 8
    x = _values(m, k, dtype=dtype)
    quantizing = {
        "group_size": block_size[1],
        "scale_format": scale_format,
        "scale_layout": "tma",
        "eps": 0.0,
    }
    product = {"block_size": block_size, "options": Options(**options)}

    def weight(name, *shape):
        parts = fake_quantize_weight(_values(*shape), block_size, scale_format)
        if mxfp4:
            parts = _values(*shape[:-1], shape[-1] // 2, dtype=torch.uint8), parts[1]
        return dict(zip((name, f"{name}_scales"), parts, strict=True))

    def on_codes(*shape):
        a, a_scales = fake_quantize(_values(*shape, k), **quantizing)
        return {"a": a, "a_scales": a_scales, "out_dtype": dtype} | product

    counts, stack = _values(experts, dtype=torch.int32), weight("w", experts, n, k)
    arguments = {
        "quantize": {"x": x} | quantizing,
        "silu_mul_quantize": {"x": _values(experts, m, 2 * k), "masked_m": counts} | quantizing,
        "rms_norm_quantize": {"x": x, "weight": _values(k), "residual": x, "norm_eps": 1e-6} | quantizing,
        "gemm": on_codes(m) | weight("w", n, k) | {"bias": None},
        "bmm": on_codes(m, experts) | stack | {"bias": _values(experts, n)},
        "grouped_gemm": on_codes(m * experts) | stack | {"offsets": counts},
        "masked_gemm": on_codes(experts, m) | stack | {"masked_m": counts, "expected_m": None},
        "linear": {"x": x, "bias": None, "scale_format": scale_format, "input_scale": None}
        | weight("w", n, k)
        | product,
        "moe": {
            "x": x,
            "topk_ids": _values(m, experts, dtype=torch.int64),
            "topk_weights": _values(m, experts),
            "activation": "gelu",
            "routed_scaling_factor": 2.5,
            "apply_router_weight_on_input": False,
            "combine": True,
        }
        | weight("w13", experts, 2 * n, k)
        | weight("w2", experts, k, n)
        | product,
    }
    backend.kernels[op](**defaults_of(getattr(torch.ops.fp8blk, op).default) | arguments[op])
