"""Builds libfp8blk.so with CMake and ninja where nvcc is found, and the CPU ops alone where it is not."""

import ctypes
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent
BUILD_FOLDER = ROOT / "build" / "cuda"
CUTLASS_DIR = os.environ.get("FP8BLK_CUTLASS_DIR", "")
# What TORCH_CUDA_ARCH_LIST may call the GPUs that have kernels.
HAS_KERNELS = re.compile(r"(9\.0|10\.[03])[af]?")
GPU_NAMES = {"hopper": "9.0", "blackwell": "10.0", "all": "9.0 10.0", "common": "9.0 10.0"}


def visible_gpus() -> list[str]:
    """Their compute capabilities, from the driver: pip has not installed torch yet."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return []
    count, major, minor = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
    if driver.cuInit(0) != 0 or driver.cuDeviceGetCount(ctypes.byref(count)) != 0:
        return []
    capabilities = []
    for device in range(count.value):
        driver.cuDeviceComputeCapability(ctypes.byref(major), ctypes.byref(minor), device)
        capabilities.append(f"{major.value}.{minor.value}")
    return capabilities


def choose_archs() -> str:
    """For cmake/cuda_archs.cmake, or "none". torch's list serves every extension, so it may name any GPU."""
    if named := os.environ.get("FP8BLK_CUDA_ARCHS", "").strip().lower():
        return named
    listed = re.findall(r"[^\s,;]+", os.environ.get("TORCH_CUDA_ARCH_LIST", "").lower().replace("+ptx", ""))
    gpus = visible_gpus() if listed in ([], ["native"]) else listed
    if not gpus:
        return "all"
    words = " ".join(GPU_NAMES.get(gpu, gpu) for gpu in gpus).split()
    if archs := sorted(set(filter(HAS_KERNELS.fullmatch, words))):
        return " ".join(archs)
    print(
        f"fp8blk: there are no kernels for {', '.join(gpus)}; FP8BLK_CUDA_ARCHS=all builds them",
        file=sys.stderr,
    )
    return "none"


def count_jobs() -> str:
    for variable in ("CMAKE_BUILD_PARALLEL_LEVEL", "MAX_JOBS"):
        if jobs := os.environ.get(variable, "").strip():
            if not jobs.isdecimal() or int(jobs) < 1:
                sys.exit(f"fp8blk: {variable} is {jobs!r}, expected a count of 1 or more")
            return jobs
    return str(len(os.sched_getaffinity(0)))


def find_nvcc() -> str | None:
    if CUDA_ARCHS == "none":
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

        cmake("--build", BUILD_FOLDER, "--parallel", count_jobs())
        package = Path(self.get_ext_fullpath(ext.name)).resolve().parent
        cmake("--install", BUILD_FOLDER, "--strip", "--prefix", package)


class WheelForEveryPython(bdist_wheel):
    """The library uses libtorch's stable ABI and nothing of Python's."""

    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


def cmake(*arguments: str | Path) -> None:
    if subprocess.run(["cmake", *arguments], check=False).returncode != 0:
        sys.exit("fp8blk: building the CUDA library failed; the reason is above")


CUDA_ARCHS = choose_archs()
NVCC = find_nvcc()
if NVCC is None:
    print("fp8blk: building the CPU ops alone (no nvcc, or no architecture to build for)", file=sys.stderr)
    setup()
else:
    cutlass = [] if CUTLASS_DIR else (ROOT / "third_party/cutlass/requirements.txt").read_text().split()
    setup(
        ext_modules=[Extension("fp8blk.libfp8blk", sources=[])],
        cmdclass={"build_ext": BuildWithCMake, "bdist_wheel": WheelForEveryPython},
        # Asked for here and not in pyproject.toml, so that a build without nvcc downloads none of them.
        setup_requires=["cmake>=3.26", "ninja", "torch==2.13.0", *cutlass],
    )
