"""SGLang's whole engine with the plugin, on a GPU and with its CUDA graphs."""

import gzip
import re

import pytest

from support.served_models import (
    MODELS,
    NEW_TOKENS,
    assert_logprobs,
    batches_of_prompts,
    write_model,
    write_two_prepared_models,
)

pytestmark = [pytest.mark.gpu, pytest.mark.slow]

OPTIONS = {
    "skip_tokenizer_init": True,
    "attention_backend": "triton",
    "sampling_backend": "pytorch",
    "max_total_tokens": 2048,
    "max_running_requests": 32,
    "context_length": 256,
    "cuda_graph_bs_decode": [1, 4, 32],
    "cuda_graph_bs_prefill": [64],
    "disable_flashinfer_autotune": True,
}
_GREEDY = {"sampling_params": {"temperature": 0, "max_new_tokens": NEW_TOKENS, "ignore_eos": True}}


@pytest.fixture
def start(monkeypatch):
    monkeypatch.setenv("FP8BLK_ENABLE", "1")
    monkeypatch.setenv("SGLANG_HOST_IP", "127.0.0.1")
    import sglang

    return lambda folder: sglang.Engine(model_path=str(folder), **OPTIONS)


def assert_serves(engine, folder):
    for prompts in batches_of_prompts():
        results = engine.generate(input_ids=prompts, return_logprob=True, logprob_start_len=0, **_GREEDY)
        tokens = [prompt + result["output_ids"] for prompt, result in zip(prompts, results, strict=True)]
        infos = (result["meta_info"] for result in results)
        steps = (info["input_token_logprobs"][1:] + info["output_token_logprobs"] for info in infos)
        assert_logprobs(folder, tokens, [[step[0] for step in row] for row in steps])


@pytest.mark.parametrize("name", MODELS)
def test_logprobs_are_those_of_from_pretrained(start, tmp_path, name):
    with start(folder := write_model(name, tmp_path)) as engine:
        assert_serves(engine, folder)
        engine.start_profile(output_dir=str(tmp_path / "trace"), activities=["GPU"], with_stack=False)
        engine.generate(input_ids=[3, 4, 5], **_GREEDY)
        engine.stop_profile()
    [trace] = (tmp_path / "trace").glob("*.gz")
    kernels = set(re.findall(r'fp8blk::[^<"]*', gzip.decompress(trace.read_bytes()).decode()))
    assert any(MODELS[name][-1] in kernel for kernel in kernels), kernels


def test_prepared_weights_are_updated_under_cuda_graphs(start, tmp_path):
    first, second = write_two_prepared_models(tmp_path)
    with start(first) as engine:
        is_done, message, *_ = engine.update_weights_from_disk(str(second))
        assert is_done, message
        assert_serves(engine, second)
