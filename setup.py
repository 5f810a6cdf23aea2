"""Builds libfp8blk.so with CMake and ninja where nvcc is found, and the CPU ops alone where it is not."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent
BUILD_FOLDER = ROOT / "build" / "cuda"
CUDA_ARCHS = os.environ.get("FP8BLK_CUDA_ARCHS", "")
CUTLASS_DIR = os.environ.get("FP8BLK_CUTLASS_DIR", "")


def find_nvcc() -> str | None:
    if CUDA_ARCHS.strip().lower() == "none":
        return None
    if named := os.environ.get("CUDACXX"):
        return shutil.which(named) or sys.exit(f"fp8blk: CUDACXX is {named}, which is not a program")
    home = os.environ.get("CUDA_HOME")
    return (home and shutil.which(f"{home}/bin/nvcc")) or shutil.which("nvcc")


class BuildWithCMake(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        return os.path.join(*fullname.split(".")) + ".so"

    def build_extension(self, ext: Extension) -> None:
        settings = [
            f"-DPython_EXECUTABLE={sys.executable}",
            f"-DCMAKE_CUDA_COMPILER={NVCC}",
            f"-DFP8BLK_CUDA_ARCHS={CUDA_ARCHS}",
            f"-DFP8BLK_CUTLASS_DIR={CUTLASS_DIR and Path(CUTLASS_DIR).resolve()}",
        ]
        # CMake's cache remembers tools and headers, and pip deletes those of each isolated build.
        environment = repr([settings, shutil.which("cmake"), shutil.which("ninja")])
        record = BUILD_FOLDER / "environment.txt"
        if not record.exists() or record.read_text() != environment:
            record.unlink(missing_ok=True)
            cmake("--fresh", "-G", "Ninja", "-S", ROOT, "-B", BUILD_FOLDER, *settings)
            record.write_text(environment)

        jobs = os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL") or str(len(os.sched_getaffinity(0)))
        cmake("--build", BUILD_FOLDER, "--parallel", jobs)
        package = Path(self.get_ext_fullpath(ext.name)).resolve().parent
        cmake("--install", BUILD_FOLDER, "--strip", "--prefix", package)


class WheelForEveryPython(bdist_wheel):
    """The library uses libtorch's stable ABI and nothing of Python's."""

    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


def cmake(*arguments: str | Path) -> None:
    if subprocess.run(["cmake", *arguments], check=False).returncode != 0:
        sys.exit("fp8blk: building the CUDA library failed; the reason is above")


NVCC = find_nvcc()
if NVCC is None:
    print("fp8blk: building the CPU ops alone (no nvcc, or FP8BLK_CUDA_ARCHS=none)", file=sys.stderr)
    setup()
else:
    cutlass = [] if CUTLASS_DIR else (ROOT / "third_party/cutlass/requirements.txt").read_text().split()
    setup(
        ext_modules=[Extension("fp8blk.libfp8blk", sources=[])],
        cmdclass={"build_ext": BuildWithCMake, "bdist_wheel": WheelForEveryPython},
        # Asked for here and not in pyproject.toml, so that a build without nvcc downloads none of them.
        setup_requires=["cmake>=3.26", "ninja", "torch==2.13.0", *cutlass],
    )
