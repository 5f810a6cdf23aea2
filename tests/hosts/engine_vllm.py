"""vLLM's whole engine with the plugin, on a GPU and with its compiler and CUDA graphs."""

import pytest
import torch

from support.served_models import (
    MODELS,
    NEW_TOKENS,
    assert_logprobs,
    assert_our_kernels,
    batches_of_prompts,
    write_model,
    write_two_prepared_models,
)

pytestmark = [pytest.mark.gpu, pytest.mark.slow]

OPTIONS = {
    "skip_tokenizer_init": True,
    "enable_prefix_caching": False,
    "max_num_seqs": 32,
    "max_model_len": 256,
    "max_num_batched_tokens": 256,
    "kv_cache_memory_bytes": 1 << 25,
    "gpu_memory_utilization": 0.02,
    "compilation_config": {"cudagraph_capture_sizes": [1, 4, 32]},
    "enable_flashinfer_autotune": False,
}
_GREEDY = {"temperature": 0, "max_tokens": NEW_TOKENS, "ignore_eos": True, "detokenize": False}


def options_for(name):
    if not name.startswith("deepseek_v4"):
        return OPTIONS
    # V4.1 makes the ids of its n-grams from the tokenizer.
    options = {"kv_cache_memory_bytes": 1 << 29, "skip_tokenizer_init": name != "deepseek_v41"}
    return OPTIONS | options | {"language_model_only": True}


@pytest.fixture
def start(monkeypatch):
    monkeypatch.setenv("FP8BLK_ENABLE", "1")
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")  # so that the profiler sees the kernels
    monkeypatch.setenv("VLLM_HOST_IP", "127.0.0.1")
    monkeypatch.setenv("VLLM_HAS_FLASHINFER_CUBIN", "1")  # or vLLM asks NVIDIA's server for them
    import vllm

    return lambda folder, **options: vllm.LLM(str(folder), **OPTIONS | options)


def generate(engine, prompts):
    from vllm import SamplingParams

    requests = [{"prompt_token_ids": prompt} for prompt in prompts]
    return engine.generate(requests, SamplingParams(logprobs=0, prompt_logprobs=0, **_GREEDY), use_tqdm=False)


def logprobs_of(engine, prompts):
    results = generate(engine, prompts)
    tokens = [[*result.prompt_token_ids, *result.outputs[0].token_ids] for result in results]
    steps = ([*result.prompt_logprobs[1:], *result.outputs[0].logprobs] for result in results)
    return tokens, [
        [step[token].logprob for token, step in zip(row[1:], choices, strict=True)]
        for row, choices in zip(tokens, steps, strict=True)
    ]


def kernels_of(engine):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        generate(engine, [[5, 6, 7]])
    return [event.name for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]


def assert_serves(engine, folder, name):
    for prompts in batches_of_prompts(name):
        assert_logprobs(folder, *logprobs_of(engine, prompts))


@pytest.mark.parametrize("name", MODELS)
def test_logprobs_are_those_of_from_pretrained(start, tmp_path, name):
    engine = start(folder := write_model(name, tmp_path), **options_for(name))
    assert_serves(engine, folder, name)
    assert_our_kernels(name, kernels_of(engine))


def test_prepared_weights_are_reloaded_after_sleep_under_cuda_graphs(start, tmp_path):
    first, second = write_two_prepared_models(tmp_path)
    engine = start(first, enable_sleep_mode=True)
    engine.sleep(level=2)
    engine.wake_up()
    engine.collective_rpc("reload_weights", kwargs={"weights_path": str(second)})
    assert_serves(engine, second, "prepared")
