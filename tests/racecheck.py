"""Launches all kernels under compute-sanitizer's racecheck, and judges the hazards that it reports.

    python tests/racecheck.py [PART PARTS]      `1 4` makes the second of every four calls

A warp's lanes meet at `__syncwarp`, and lane 0 arrives on a barrier for them all. racecheck 2025.3 reports
the other lanes' accesses as races, so those are passed over. Every product here runs on one SM.
"""

import collections
import re
import subprocess
import sys
from pathlib import Path

SANITIZER = (
    "compute-sanitizer --tool racecheck --racecheck-report hazard --print-limit 0 --show-backtrace no "
    "--kernel-name kns=fp8blk"
)
_ACCESS = re.compile(r"=+ +(?:Read|Write) Thread.*?\((\d+),\d+,\d+\).*? at (.*)")
_MOST_WORK = 2e8  # M x N x K; every access to shared memory goes through the host


def launch(part, parts):
    import torch

    from support import all_kernels
    from support.planned_cases import path_of, random_cases

    def work(case):
        return case.m * case.n * case.k

    device = torch.cuda.current_device()
    small = [case._replace(num_sms=1) for case in random_cases(20_000, seed=0) if work(case) <= _MOST_WORK]
    # The last case of each path stays: the smallest that goes round the rings of buffers, if any does.
    small.sort(key=lambda case: (case.k <= 2048, work(case)), reverse=True)
    calls = all_kernels.calls("cuda", device, {path_of(case, device): case for case in small})[part::parts]
    ours = [call for call in calls if call.settings.get("backend") != "cutlass"]
    all_kernels.launch(call._replace(settings=call.settings | {"num_sms": 1}) for call in ours)


def is_relayed(earlier, later):
    """Whether lane 0 arrives on behalf of the earlier access. Each is a thread and a place in a kernel."""
    (thread, place), (other_thread, _) = earlier, later
    in_gemm = any(
        kernel in place for kernel in ("gemm_kernel", "mxfp8_kernel", "mxfp4_", "fused_experts", "run_chain")
    )
    return in_gemm and thread % 32 != 0 and thread // 32 != other_thread // 32


def races_in(lines):
    """Counts the hazards that are not relayed, by their two places, and prints all other news."""
    races, accesses = collections.Counter(), []
    for line in lines:
        if access := _ACCESS.match(line):
            accesses.append((int(access[1]), access[2]))
        elif "hazard detected" in line:
            if accesses:
                raise ValueError(f"racecheck named one access alone: {accesses}")
        elif not re.match(r"=+ *(Current Value.*)?$", line):
            print(line, end="", flush=True)
        if len(accesses) == 2:
            if not is_relayed(*accesses):
                places = tuple(place for _, place in accesses)
                if places not in races:
                    print("RACE", *accesses, flush=True)
                races[places] += 1
            accesses = []
    return races


def main(part="0", parts="1"):
    folder = str(Path(__file__).parent)
    program = f"import sys; sys.path.append({folder!r}); import racecheck; racecheck.launch({part}, {parts})"
    command = [*SANITIZER.split(), sys.executable, "-c", program]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        races = races_in(process.stdout)
    print(f"{races.total()} hazards that lane 0 does not account for")
    return bool(races or process.returncode)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
