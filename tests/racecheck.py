"""Makes the kernel tour under compute-sanitizer's racecheck, and judges the hazards that it reports.

    python tests/racecheck.py [PART PARTS]      `1 4` makes the second of every four calls

Two things that the GEMM does are beyond racecheck 2025.3:
- A warp's lanes meet at `__syncwarp`, and lane 0 arrives on a barrier for them all. racecheck orders only
  lane 0's own accesses, so the other lanes' are passed over. A missing barrier shows in lane 0's too.
- A kernel that sends with `st.async` never ends under it, so the tour splits no K.

Paths that only large problems take, such as the quantizer beside the GEMM, are left out too.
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


def tour(part, parts):
    import torch

    import kernel_tour
    from planned_cases import Case, cases_by_path

    device = torch.cuda.current_device()
    smallest = {path: own[-1] for path, own in cases_by_path(device).items() if "split" not in path}
    cases = {path: case for path, case in smallest.items() if case.m * case.n * case.k <= _MOST_WORK}
    cases |= {  # on one SM, round every ring of buffers more than once
        "laps of few tokens": Case("gemm", 5, 136, 4224, (128, 128), 1),
        "laps while quantizing": Case("linear", 5, 136, 4224, (128, 128), 1),
        "laps of tiles": Case("gemm", 130, 1032, 144, (128, 128), 1),
        "laps of many tokens": Case("gemm", 70, 136, 4224, (128, 128), 1),
        "laps while widening": Case("gemm", 18, 136, 2192, (1, 32), 1),
    }
    stops = kernel_tour.stops("cuda", device, cases)[part::parts]
    kernel_tour.visit(stop._replace(settings=stop.settings | {"batch_invariant": True}) for stop in stops)


def is_relayed(earlier, later):
    """Whether lane 0 arrives on behalf of the earlier access. Each is a thread and a place in a kernel."""
    (thread, place), (other_thread, _) = earlier, later
    in_gemm = "gemm_kernel" in place or "widened_kernel" in place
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
    program = f"import sys; sys.path.append({folder!r}); import racecheck; racecheck.tour({part}, {parts})"
    command = [*SANITIZER.split(), sys.executable, "-c", program]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        races = races_in(process.stdout)
    print(f"{races.total()} hazards that lane 0 does not account for")
    return bool(races or process.returncode)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
