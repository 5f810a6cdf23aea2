"""Starts `vllm serve` on a checkpoint, and prints an answer of its and its perplexity on a text.

python -m benchmarks.server.perplexity FOLDER TEXT_FILE [vLLM's arguments]

Run it on a model's bf16 folder, and with FP8BLK_ENABLE=1 on the one that `fp8blk quantize` made of it.
"""

import argparse
import contextlib
import json
import math
import socket
import statistics
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

WINDOW = 512
_QUESTION = "What is the capital of France?"


@contextlib.contextmanager
def served(folder: str, arguments: list[str]) -> Iterator[Callable[..., Any]]:
    """Gives a function that posts a request to the server."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def post(path: str, **body: Any) -> Any:
        data, headers = json.dumps(body | {"model": folder}).encode(), {"Content-Type": "application/json"}
        with opener.open(urllib.request.Request(f"http://127.0.0.1:{port}{path}", data, headers)) as reply:
            return json.load(reply)

    command = ["vllm", "serve", folder, "--host", "127.0.0.1", "--port", str(port), *arguments]
    with subprocess.Popen(command, stdout=sys.stderr) as server:
        try:
            while server.poll() is None:
                with contextlib.suppress(OSError):
                    post("/tokenize", prompt=_QUESTION)
                    break
                time.sleep(1)
            else:
                raise SystemExit(f"vllm serve ended with status {server.returncode}")
            yield post
        finally:
            server.terminate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder")
    parser.add_argument("text", type=Path)
    arguments, vllm_arguments = parser.parse_known_args()
    with served(arguments.folder, vllm_arguments) as post:
        messages = [{"role": "user", "content": _QUESTION}]
        [answer] = post("/v1/chat/completions", messages=messages, temperature=0, max_tokens=24)["choices"]
        print(_QUESTION, answer["message"]["content"])
        tokens, logprobs = post("/tokenize", prompt=arguments.text.read_text())["tokens"], []
        for window in (tokens[start : start + WINDOW] for start in range(0, len(tokens) - 1, WINDOW)):
            [reply] = post("/v1/completions", prompt=window, max_tokens=1, prompt_logprobs=0)["choices"]
            steps = zip(window[1:], reply["prompt_logprobs"][1:], strict=True)
            logprobs += [choices[str(token)]["logprob"] for token, choices in steps]
        print(f"perplexity {math.exp(-statistics.mean(logprobs)):.3f} over {len(logprobs)} tokens")


if __name__ == "__main__":
    main()
