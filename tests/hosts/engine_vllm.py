"""vLLM's whole engine with the plugin, on a GPU and with its compiler and CUDA graphs."""

import pytest
import torch

import fp8blk
from support.served_models import NEW_TOKENS, assert_logprobs, batches_of_prompts, served  # noqa: F401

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


def test_logprobs_are_those_of_from_pretrained(served, monkeypatch):  # noqa: F811
    monkeypatch.setenv("FP8BLK_ENABLE", "1")
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")  # so that the profiler sees the kernels
    monkeypatch.setenv("VLLM_HOST_IP", "127.0.0.1")
    import vllm

    folder, kernel = served
    model, engine = fp8blk.from_pretrained(folder, device="cuda"), vllm.LLM(str(folder), **OPTIONS)
    greedy = vllm.SamplingParams(
        temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True, detokenize=False, logprobs=0, prompt_logprobs=0
    )
    for prompts in batches_of_prompts():
        requests = [{"prompt_token_ids": prompt} for prompt in prompts]
        results = engine.generate(requests, greedy, use_tqdm=False)
        tokens = [[*result.prompt_token_ids, *result.outputs[0].token_ids] for result in results]
        steps = ([*result.prompt_logprobs[1:], *result.outputs[0].logprobs] for result in results)
        logprobs = [
            [step[token].logprob for token, step in zip(row[1:], choices, strict=True)]
            for row, choices in zip(tokens, steps, strict=True)
        ]
        assert_logprobs(model, tokens, logprobs)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        engine.generate(requests[0], greedy, use_tqdm=False)
    names = {event.name for event in profile.events() if "fp8blk::" in event.name}
    assert any(kernel in name for name in names), names
