# mypy: disable-error-code="import-not-found"
"""DeepSeek V4's and V4.1's `wo_a`, a stack of weights that SGLang would widen to bf16 on Hopper."""

import functools
from collections.abc import Callable
from typing import Any

from sglang.srt.arg_groups import model_hook
from sglang.srt.arg_groups.model_override_base import model_config_of, resolving_view
from sglang.srt.configs.model_config import is_deepseek_v4
from sglang.srt.connector import ConnectorType
from sglang.srt.environ import envs
from sglang.srt.layers.quantization.fp8 import Fp8Config
from sglang.srt.runtime_context import get_platform
from sglang.srt.utils.common import parse_connector_type
from torch import Tensor

from ..._ops.gemm import linear
from .._hooks import misfits
from .._plugins import log
from .._terms import invariant_if, why_not_here
from .linear import operands_of, takes_linear_layers
from .needs import DEEPSEEK_V4_NEEDS

Function = Callable[..., Any]


def _may_take() -> bool:
    """On Blackwell SGLang's attention kernel reads the weight itself."""
    return not why_not_here() and not get_platform().is_blackwell


def _keep_fp8(own: Function, server_args: Any) -> None:
    """Sets SGLang's own switch unless the user has. Some conversions of V4 hold this weight in bf16."""
    switch, settings = envs.SGLANG_OPT_FP8_WO_A_GEMM, resolving_view(server_args)
    is_chosen = switch.is_set()
    own(server_args)
    if is_chosen or settings.fp8_gemm_runner_backend not in ("auto", "deep_gemm"):
        return
    if parse_connector_type(settings.model_path) == ConnectorType.INSTANCE:  # it has no config yet
        return
    model = model_config_of(server_args)
    if is_deepseek_v4(model.hf_config) and _may_take():
        switch.set(model_hook._probe_wo_a_weight_dtype(model, settings.download_dir) in (None, "F8_E4M3"))


def _stays_fp8(own: Function, quant_config: Any) -> bool:
    is_v41 = isinstance(quant_config, Fp8Config) and quant_config.weight_block_size == [32, 32]
    return bool(envs.SGLANG_OPT_FP8_WO_A_GEMM.get() if is_v41 else own(quant_config))


def _project(own: Function, rotate: Function, attention: Any, o: Tensor, **kwargs: Any) -> Any:
    """From the heads `[T, H, D]`, whose rotation is still to be undone, to `[T, G, R]`."""
    operands = operands_of(attention.wo_a) if attention.wo_a_fp8 else None
    if operands is None:
        return own(attention, o, **kwargs)
    rotated = o[..., -attention.qk_rope_head_dim :]
    rotate(rotated, None, attention.freqs_cis, positions=kwargs["positions"], inverse=True)
    groups = (attention.n_local_groups, -1)
    x = o.unflatten(1, groups).flatten(2)
    weight, scales = operands.weight.unflatten(0, groups), operands.scales.unflatten(0, groups)
    with invariant_if(operands.is_invariant):
        return linear(x, weight, scales, block_size=operands.block_size, scale_format=operands.scale_format)


@functools.cache
def _take_wo_a() -> None:
    if found := misfits(DEEPSEEK_V4_NEEDS):
        log.error(f"fp8blk does not fit this SGLang's DeepSeek V4, and leaves wo_a to it: {'; '.join(found)}")
        return
    from sglang.srt.models import deepseek_v4

    layer = deepseek_v4.MQALayer
    project = functools.partial(_project, layer._project_wo_a, deepseek_v4.fused_rope_inplace)
    layer._project_wo_a = lambda attention, o, **kwargs: project(attention, o, **kwargs)
    deepseek_v4.wo_a_fp8_gemm_enabled = functools.partial(_stays_fp8, deepseek_v4.wo_a_fp8_gemm_enabled)
    deepseek_v4.DeepseekV4ForCausalLM._setup_fp8_wo_a_scales = lambda *_: None  # for DeepGEMM


def before_making(model_config: Any) -> None:
    """The model's code is hooked only now, so that no other model depends on importing it."""
    if is_deepseek_v4(model_config.hf_config) and takes_linear_layers() and _may_take():
        _take_wo_a()


HOOKS: dict[str, Function] = {"arg_groups.serving_hook:handle_environment_variables": _keep_fp8}
