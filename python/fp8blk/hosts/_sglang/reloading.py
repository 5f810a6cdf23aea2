# mypy: disable-error-code="import-not-found"
"""Keeps prepared weights right through SGLang's online updates, which end by processing each layer again."""

from collections.abc import Callable
from typing import Any

from sglang.srt.arg_groups.model_override_base import resolving_view
from sglang.srt.runtime_context import get_server_args

from .._prepared import PLAIN_LOAD_FORMATS, all_prepared


def may_rewrite_weights() -> bool:
    """Not if SGLang takes `state_dict` for the layers' own memory, or slices their weights as it runs."""
    settings = resolving_view(get_server_args())
    return bool(
        settings.load_format in PLAIN_LOAD_FORMATS
        and settings.weight_cache_mode == "off"
        and not settings.cpu_offload_gb
        and not settings.enable_cp_decode_attn_tp
    )


def _restore(own: Callable[..., None], model: Any, target_device: Any) -> None:
    own(model, target_device)
    for prepared in all_prepared(model):
        prepared.restore()


HOOKS: dict[str, Callable[..., Any]] = {
    "model_loader.loader:DefaultModelLoader.restore_weights_before_loading": _restore
}
