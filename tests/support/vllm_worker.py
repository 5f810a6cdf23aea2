"""The released vLLM on its CPU platform, with the plugin. Import this before vLLM."""

import contextlib
import os

os.environ |= {
    "FP8BLK_ENABLE": "1",
    "VLLM_TARGET_DEVICE": "cpu",
    "CUDA_VISIBLE_DEVICES": "",  # else vLLM turns Triton off for lack of a GPU, and its CPU platform refuses
    "TRITON_INTERPRET": "1",  # for vLLM's own quantizer and rotation
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
}

import torch
from vllm.config import set_current_vllm_config
from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment
from vllm.engine.arg_utils import EngineArgs
from vllm.utils.torch_utils import set_default_torch_dtype


@contextlib.contextmanager
def engine(folder, store=None, rank=0, **arguments):
    """What a worker has set up when it makes a model. EngineArgs loads the plugins."""
    config = EngineArgs(
        model=str(folder), skip_tokenizer_init=True, enforce_eager=True, max_model_len=64, **arguments
    ).create_engine_config()
    with set_current_vllm_config(config), set_default_torch_dtype(torch.bfloat16), torch.no_grad():
        ranks = config.parallel_config.tensor_parallel_size
        init_distributed_environment(ranks, rank, f"file://{store or folder / 'store'}", rank, "gloo")
        ensure_model_parallel_initialized(ranks, 1)
        yield config
