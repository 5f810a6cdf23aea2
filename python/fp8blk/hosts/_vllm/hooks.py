# mypy: disable-error-code="import-not-found"
"""Puts fp8blk's kernels in front of vLLM's own, wherever vLLM chooses one by itself."""

import functools
import inspect
from typing import Any

from vllm import envs, model_inspection
from vllm.model_executor.kernels import linear as linear_kernels
from vllm.model_executor.layers.fused_moe.oracle import mxfp8 as mxfp8_oracle
from vllm.model_executor.layers.fused_moe.oracle.fp8 import Fp8MoeBackend
from vllm.model_executor.layers.quantization.modelopt import ModelOptLinearMethod
from vllm.models.deepseek_v41 import quant_config as deepseek_v41
from vllm.platforms import PlatformEnum, current_platform

from ... import _config
from ..._version import __version__
from .. import _hooks
from .._plugins import PREPARE_SWITCH, SWITCH, is_on, log
from . import linear, mxfp4, reloading, routing, shards
from .experts import Fp8blkBatchedExperts, Fp8blkExperts
from .needs import COMPILER_NEEDS


def _add_linear_kernels() -> None:
    # register_linear_kernel would put them last, behind kernels that take every layer.
    for platform in (PlatformEnum.CUDA, PlatformEnum.CPU, PlatformEnum.UNSPECIFIED):
        for kernels, own in (
            (linear_kernels._POSSIBLE_FP8_BLOCK_KERNELS, linear.Fp8blkBlockScaledLinearKernel),
            (linear_kernels._POSSIBLE_FP8_KERNELS, linear.Fp8blkScaledLinearKernel),
            (linear_kernels._POSSIBLE_MXFP8_KERNELS, linear.Fp8blkMxfp8LinearKernel),
        ):
            kernels.setdefault(platform, []).insert(0, own)


def _add_batched_kernel() -> None:
    """vLLM has no list of these to add to, but passes its candidates through one function."""
    resolve = linear_kernels._resolve_backend_kernels

    def with_batched_kernel(kernels: list[type], *args: Any, quantization: str, **kwargs: Any) -> list[type]:
        resolved = list(resolve(kernels, *args, quantization=quantization, **kwargs))
        if quantization != "mxfp8" or linear_kernels._get_linear_backend(quantization="mxfp8") != "auto":
            return resolved
        # There DeepSeek V4.1's attention reads this weight itself, as vLLM's kernel lays it out.
        if current_platform.is_device_capability(80) or current_platform.is_device_capability_family(100):
            return resolved
        return [linear.Fp8blkMxfp8BmmLinearKernel, *resolved]

    linear_kernels._resolve_backend_kernels = with_batched_kernel


def _keep_kernels_of_deepseek_v41() -> None:
    """On several Hopper GPUs its own method would replace the chosen kernel by one on a bf16 copy."""
    own_method = deepseek_v41._mxfp8_linear_method_cls
    kernel = linear.Fp8blkMxfp8LinearKernel

    def method() -> Any:
        is_ours = kernel.__name__ not in envs.VLLM_DISABLED_KERNELS and kernel.is_supported()[0]
        return ModelOptLinearMethod if is_ours and current_platform.is_device_capability(90) else own_method()

    deepseek_v41._mxfp8_linear_method_cls = method


def _add_experts() -> None:
    own = {"fp8blk": Fp8blkExperts, "fp8blk_batched": Fp8blkBatchedExperts}
    platforms_own = current_platform.get_moe_backends
    current_platform.get_moe_backends = lambda: own | platforms_own()

    # The choice for MXFP8 does not ask the platform.
    classes_of = mxfp8_oracle._mxfp8_backend_to_kernel_cls
    mxfp8_oracle._SUPPORTED_BACKENDS = (Fp8MoeBackend.OOT, *mxfp8_oracle._SUPPORTED_BACKENDS)
    mxfp8_oracle._mxfp8_backend_to_kernel_cls = lambda backend: (
        [Fp8blkExperts] if backend is Fp8MoeBackend.OOT else classes_of(backend)
    )


def _name_kernels_in_table() -> None:
    """vLLM's table of backends knows a linear kernel by the module that defines it."""
    describe = model_inspection._describe_kernel

    def describe_ours_too(method: object, *args: Any, **kwargs: Any) -> Any:
        for value in vars(method).values():
            if isinstance(value, linear.KERNELS):
                return type(value).__name__, {}
        described = describe(method, *args, **kwargs)
        if described and described[0] == mxfp4.Fp8blkMxfp4Experts.__name__:
            return described[0], {"w": "mxfp4", "a": "float8_e4m3fn"}
        return described

    model_inspection._describe_kernel = describe_ours_too


@functools.cache
def _add_fusions() -> None:
    if found := _hooks.misfits(COMPILER_NEEDS):
        log.error(
            f"fp8blk does not fit this vLLM's compiler, and runs without its fusions: {'; '.join(found)}"
        )
        return
    from . import attention, fusion

    attention.install()
    fusion.install()


def _await_compiler() -> None:
    """Importing vLLM's compiler can start CUDA, which must not happen before a worker has chosen its GPU."""
    pass_manager_name = current_platform.get_pass_manager_cls

    def name_after_adding_fusions() -> Any:
        _add_fusions()
        return pass_manager_name()

    current_platform.get_pass_manager_cls = name_after_adding_fusions


def misfits() -> list[str]:
    """A later release may ask more of a kernel."""
    return [
        f"vLLM's kernels need {', '.join(sorted(kernel.__abstractmethods__))}, which {kernel.__name__} lacks"
        for kernel in (*linear.KERNELS, Fp8blkExperts, Fp8blkBatchedExperts, mxfp4.Fp8blkMxfp4Experts)
        if inspect.isabstract(kernel)
    ]


def install() -> None:
    _add_linear_kernels()
    _add_batched_kernel()
    _keep_kernels_of_deepseek_v41()
    _add_experts()
    _name_kernels_in_table()
    for part in (shards, mxfp4, routing, reloading):
        part.install()
    _await_compiler()
    # vLLM keys its compiled graphs on the variables in this table, and copies them to Ray's workers. Without
    # these entries it would reuse a graph that was traced with the other kernels.
    envs.environment_variables[SWITCH] = lambda: __version__
    envs.environment_variables[PREPARE_SWITCH] = lambda: is_on(PREPARE_SWITCH, default=True)
    envs.environment_variables["FP8BLK_BACKEND"] = lambda: _config.DEFAULT
