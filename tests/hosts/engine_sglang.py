"""SGLang's whole engine with the plugin, on a GPU and with its CUDA graphs."""

import gzip
import json

import pytest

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


def options_for(name):
    if not name.startswith("deepseek_v4"):
        return OPTIONS
    # Its cache has pages of 256 tokens, and a tenth of them for the sliding window.
    return OPTIONS | {
        "attention_backend": "dsv4",
        "max_total_tokens": 1 << 17,
        "skip_tokenizer_init": name != "deepseek_v41",
    }


@pytest.fixture
def start(monkeypatch):
    monkeypatch.setenv("FP8BLK_ENABLE", "1")
    monkeypatch.setenv("SGLANG_HOST_IP", "127.0.0.1")
    import sglang

    return lambda folder, name: sglang.Engine(model_path=str(folder), **options_for(name))


def logprobs_of(engine, prompts):
    results = engine.generate(input_ids=prompts, return_logprob=True, logprob_start_len=0, **_GREEDY)
    tokens = [prompt + result["output_ids"] for prompt, result in zip(prompts, results, strict=True)]
    infos = (result["meta_info"] for result in results)
    steps = (info["input_token_logprobs"][1:] + info["output_token_logprobs"] for info in infos)
    return tokens, [[step[0] for step in row] for row in steps]


def kernels_of(engine, folder):
    engine.start_profile(output_dir=str(folder / "trace"), activities=["GPU"], with_stack=False)
    engine.generate(input_ids=[5, 6, 7], **_GREEDY)
    engine.stop_profile()
    [trace] = (folder / "trace").glob("*.gz")
    events = json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]
    return [event["name"] for event in events if event.get("cat") == "kernel"]


def assert_serves(engine, folder, name):
    for prompts in batches_of_prompts(name):
        assert_logprobs(folder, *logprobs_of(engine, prompts))


@pytest.mark.parametrize("name", MODELS)
def test_logprobs_are_those_of_from_pretrained(start, tmp_path, name):
    with start(folder := write_model(name, tmp_path), name) as engine:
        assert_serves(engine, folder, name)
        assert_our_kernels(name, kernels_of(engine, tmp_path))


def test_prepared_weights_are_updated_under_cuda_graphs(start, tmp_path):
    first, second = write_two_prepared_models(tmp_path)
    with start(first, "prepared") as engine:
        is_done, message, *_ = engine.update_weights_from_disk(str(second))
        assert is_done, message
        assert_serves(engine, second, "prepared")
