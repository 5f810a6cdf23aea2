# mypy: disable-error-code="import-not-found"
"""Keeps prepared weights right where vLLM writes weights and does not process them afterwards."""

from typing import Any

from vllm.config import get_current_vllm_config_or_none
from vllm.model_executor.model_loader.reload import inplace

from .._prepared import PLAIN_LOAD_FORMATS, all_prepared


def may_rewrite_weights() -> bool:
    """Not if vLLM takes `state_dict` for the layers' own memory, or patches single values in it."""
    config = get_current_vllm_config_or_none()
    return config is None or (
        config.load_config.load_format in (*PLAIN_LOAD_FORMATS, "sharded_state", "runai_streamer_sharded")
        and not config.offload_config.uva.cpu_offload_gb
        and not config.parallel_config.enable_elastic_ep
        and getattr(config.weight_transfer_config, "backend", None) != "sparse_nccl"
    )


def install() -> None:
    reload = inplace.reload_weights_from_iterator

    def reload_and_prepare(
        vllm_config: Any, model: Any, weights_iterator: Any, is_checkpoint_format: bool, **kwargs: Any
    ) -> None:
        """Weights in "kernel format" are copied straight into the parameters."""
        layers = [] if is_checkpoint_format else all_prepared(model)
        for prepared in layers:
            prepared.restore()
        reload(vllm_config, model, weights_iterator, is_checkpoint_format, **kwargs)
        for prepared in layers:
            prepared.refresh()

    inplace.reload_weights_from_iterator = reload_and_prepare
