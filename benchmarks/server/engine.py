# mypy: disable-error-code="import-not-found"
"""One vLLM engine and its measurements. The plugin is chosen at import, so each has a process of its own."""

import itertools
import json
import os
import random
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from . import models

BATCHES, PROMPT_TOKENS, PREFILL_TOKENS = (1, 16, 128), 128, 4096
_GREEDY = {"temperature": 0, "ignore_eos": True, "detokenize": False}


class Kernel(NamedTuple):
    start: float
    end: float
    name: str


def _prompts(count: int, length: int) -> list[dict[str, list[int]]]:
    generator = random.Random(count * length)
    return [
        {"prompt_token_ids": generator.choices(range(models.LEAST_VOCABULARY), k=length)}
        for _ in range(count)
    ]


def busy_time(kernels: list[Kernel]) -> float:
    """The time in which at least one kernel runs. Ours overlap, so their sum would be too long."""
    total = reached = 0.0
    for start, end, _ in kernels:
        total += max(end - max(start, reached), 0)
        reached = max(reached, end)
    return total


class Engine:
    def __init__(self, folder: Path, config: dict[str, Any], plugin: bool, options: dict[str, Any]) -> None:
        os.environ |= {"FP8BLK_ENABLE": str(int(plugin)), "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
        import vllm
        from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

        folder.mkdir(parents=True, exist_ok=True)
        (folder / "config.json").write_text(json.dumps(config))
        # vLLM's own dummy weights are so small that every token would get the same logits and experts.
        DummyModelLoader.load_weights = lambda loader, model, config: models.fill(model)
        cache_tokens = max(BATCHES) * (PROMPT_TOKENS + 192)  # room for all the rounds of `rate`
        usual = {
            "load_format": "dummy",
            "skip_tokenizer_init": True,
            "enable_prefix_caching": False,
            "max_num_seqs": max(BATCHES),
            "max_model_len": 2 * PREFILL_TOKENS,
            "max_num_batched_tokens": PREFILL_TOKENS,
            "kv_cache_memory_bytes": cache_tokens * models.cache_bytes_a_token(config),
            "gpu_memory_utilization": 0.1,  # the engines share a GPU, and the cache's size is given
            "compilation_config": {"cudagraph_capture_sizes": list(BATCHES)},
        }
        self._vllm, self._llm = vllm, vllm.LLM(str(folder), **usual | options)
        self._request_ids = (f"decoding-{number}" for number in itertools.count())
        self._decoding: list[str] = []

    def backends(self) -> list[str]:
        from vllm.model_inspection import collect_layer_backends

        [rows] = self._llm.apply_model(collect_layer_backends)
        return sorted({row.backend for row in rows} - {"unquantized"})

    def _generate(self, count: int, length: int, **sampling: int) -> Any:
        parameters = self._vllm.SamplingParams(**_GREEDY, **sampling)
        return self._llm.generate(_prompts(count, length), parameters, use_tqdm=False)

    def prompt_logprobs(self) -> list[float]:
        return [
            choices[token].logprob
            for result in self._generate(4, PROMPT_TOKENS, max_tokens=1, prompt_logprobs=0)
            for token, choices in zip(result.prompt_token_ids[1:], result.prompt_logprobs[1:], strict=True)
        ]

    def decoded_logprobs(self) -> list[list[tuple[int, float]]]:
        """Each sequence's tokens, with their logprobs."""
        outputs = [result.outputs[0] for result in self._generate(16, 32, max_tokens=8, logprobs=0)]
        return [
            [(token, step[token].logprob) for token, step in zip(o.token_ids, o.logprobs, strict=True)]
            for o in outputs
        ]

    def begin(self, batch: int | None) -> None:
        """Brings that many requests past their prompts. With None, `rate` and `kernels` measure prefill."""
        engine = self._llm.llm_engine
        engine.abort_request(self._decoding)
        self._decoding = list(itertools.islice(self._request_ids, batch or 0))
        kind = self._vllm.sampling_params.RequestOutputKind.DELTA
        for request_id, prompt in zip(self._decoding, _prompts(batch or 0, PROMPT_TOKENS), strict=True):
            sampling = self._vllm.SamplingParams(**_GREEDY, max_tokens=1024, output_kind=kind)
            engine.add_request(request_id, prompt, sampling)
        self._run(10 if batch else 2)
        torch.cuda.synchronize()

    def _run(self, steps: int) -> int:
        """Gives the number of tokens that were decoded or prefilled."""
        if not self._decoding:
            self._generate(4 * steps, PREFILL_TOKENS // 4, max_tokens=1)
            return steps * PREFILL_TOKENS
        results = (result for _ in range(steps) for result in self._llm.llm_engine.step())
        return sum(len(result.outputs[0].token_ids) for result in results)

    def rate(self) -> float:
        """Tokens a second, by the wall clock."""
        if self._decoding:
            self._run(4)  # the scheduler works ahead of the GPU, which has caught up during the pause
        start = time.perf_counter()
        rate = self._run(20 if self._decoding else 4) / (time.perf_counter() - start)
        torch.cuda.synchronize()
        return rate

    def kernels(self, steps: int) -> list[Kernel]:
        """In the order of their starts, in microseconds."""
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            self._run(steps)
            torch.cuda.synchronize()
        events = (event for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA)
        return sorted(Kernel(event.time_range.start, event.time_range.end, event.name) for event in events)


_engine: Engine


def start(*arguments: Any) -> None:
    global _engine
    _engine = Engine(*arguments)


def call(method: Callable[..., Any], *arguments: Any) -> Any:
    return method(_engine, *arguments)
