"""Takes every language and vision-language architecture of transformers' through every way to FP8.

python tests/sweep_architectures.py [MODEL_TYPE ...] [--size whole] [--part 1/4]
"""

import argparse
import logging
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from pathlib import Path

import transformers

from support.architectures import CannotBuild, check
from support.small_configs import CLASSES, SIZES


def verdict_of(model_type, size):
    """A word or two to count, and the details."""
    with tempfile.TemporaryDirectory() as folder:
        try:
            outcome = check(model_type, size, Path(folder))
        except CannotBuild as reason:
            return "not built", str(reason)
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            message = " ".join(str(error).split())[:300]
            return "FAILED", f"{type(error).__name__}: {message} ({Path(place.filename).name}:{place.lineno})"
    if outcome.refusal:
        return "refused", outcome.refusal
    details = f"{outcome.share:.0%} FP8, error {outcome.error:.2f}{', with an image' * outcome.ran_images}"
    if outcome.their_refusal:
        return "right, transformers refuses", f"{details}; {outcome.their_refusal}"
    return "right, transformers agrees", details


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model_types", nargs="*", metavar="MODEL_TYPE", default=sorted(CLASSES))
    parser.add_argument("--size", choices=SIZES, action="append")
    parser.add_argument("--part", default="1/1", help="I/N runs every Nth model type, from the Ith")
    options = parser.parse_args()
    transformers.logging.disable_progress_bar()
    logging.disable(logging.CRITICAL)
    warnings.simplefilter("ignore")
    part, parts = map(int, options.part.split("/"))
    counts = Counter()
    for size in options.size or SIZES:
        for model_type in options.model_types[part - 1 :: parts]:
            verdict, details = verdict_of(model_type, size)
            counts[size, verdict] += 1
            print(f"{model_type} {size}: {verdict}: {details}", flush=True)
    print(f"With transformers {transformers.__version__}:")
    for (size, verdict), count in sorted(counts.items()):
        print(f"{count:5} {size}: {verdict}")
    return any(verdict == "FAILED" for _, verdict in counts)


if __name__ == "__main__":
    sys.exit(main())
