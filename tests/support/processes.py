"""Starts the ranks of a process group, or a host's process, on the same modules as the tests."""

import contextlib
import os
import subprocess
import sys

import torch

# After DDP, FSDP2 or a DTensor op, gloo's threads outlive destroy_process_group(). One that frees its last
# tensor while Python shuts down aborts the process, so a rank that has passed skips the shutdown.
RANK = """
import os, runpy, sys
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
os._exit(0)
"""


def run_ranks(world_size, script, *arguments):
    """Each gets its rank as a last argument. Returns their exit statuses."""
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-u", "-c", RANK, script, *map(str, arguments)]
    with contextlib.ExitStack() as stack:
        ranks = []
        for rank in range(world_size):
            ranks.append(subprocess.Popen([*command, str(rank)], env=env))
            stack.callback(ranks[-1].kill)
        return [process.wait(timeout=600) for process in ranks]


def start(program, switch, words):
    """Runs it under this FP8BLK_ENABLE, where fp8blk must log a line with each of `words` and no other."""
    env = os.environ | {"FP8BLK_ENABLE": switch}
    result = subprocess.run([sys.executable, "-c", program], env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    lines = [line for line in result.stderr.splitlines() if "fp8blk " in line]
    assert len(lines) == len(words), result.stderr
    assert all(part in line for part, line in zip(words, lines, strict=True)), result.stderr
    return result.stdout


def return_spare_memory():
    """To xdist's other workers, which share the GPU."""
    if torch.cuda.memory_reserved() > 1 << 31:
        torch.cuda.empty_cache()


def output_of(program, **environment):
    """What the program prints, in a process of its own."""
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)} | environment
    result = subprocess.run([sys.executable, "-c", program], env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout
