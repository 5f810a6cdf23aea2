"""What `import fp8blk` adds to `import torch`, in new processes: python -m benchmarks.import_time"""

import statistics
import subprocess
import sys

PROGRAM = """
import time
start = time.perf_counter()
import torch
middle = time.perf_counter()
import fp8blk
print(middle - start, time.perf_counter() - middle)
"""

if __name__ == "__main__":
    runs = [subprocess.check_output([sys.executable, "-c", PROGRAM]).split() for _ in range(5)]
    theirs, ours = (statistics.median(map(float, column)) for column in zip(*runs, strict=True))
    print(f"import torch: {theirs:.3f} s; import fp8blk adds {ours:.3f} s ({ours / theirs:.1%})")
