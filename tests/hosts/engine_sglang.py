"""SGLang's whole engine with the plugin, on a GPU and with its CUDA graphs."""

import gzip
import re

import pytest

import fp8blk
from support.served_models import NEW_TOKENS, assert_logprobs, batches_of_prompts, served  # noqa: F401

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


def test_logprobs_are_those_of_from_pretrained(served, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.setenv("FP8BLK_ENABLE", "1")
    monkeypatch.setenv("SGLANG_HOST_IP", "127.0.0.1")
    import sglang

    (folder, kernel), runs = served, []
    with sglang.Engine(model_path=str(folder), **OPTIONS) as engine:
        for prompts in batches_of_prompts():
            results = engine.generate(input_ids=prompts, return_logprob=True, logprob_start_len=0, **_GREEDY)
            tokens = [prompt + result["output_ids"] for prompt, result in zip(prompts, results, strict=True)]
            infos = (result["meta_info"] for result in results)
            steps = (info["input_token_logprobs"][1:] + info["output_token_logprobs"] for info in infos)
            runs.append((tokens, [[step[0] for step in row] for row in steps]))
        engine.start_profile(output_dir=str(tmp_path / "trace"), activities=["GPU"], with_stack=False)
        engine.generate(input_ids=prompts[0], **_GREEDY)
        engine.stop_profile()

    model = fp8blk.from_pretrained(folder, device="cuda")
    for tokens, logprobs in runs:
        assert_logprobs(model, tokens, logprobs)
    [trace] = (tmp_path / "trace").glob("*.gz")
    names = set(re.findall(r"fp8blk::[^<\"]*", gzip.decompress(trace.read_bytes()).decode()))
    assert any(kernel in name for name in names), names
