"""What the build asks for and produces. No test here runs a compiler."""

import ctypes
import importlib.metadata
import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest
import torch

import fp8blk

ROOT = Path(__file__).resolve().parents[2]
PACKAGE = Path(fp8blk.__file__).resolve().parent
LIBRARY = PACKAGE / "libfp8blk.so"
CUTLASS_PIN = (ROOT / "third_party/cutlass/requirements.txt").read_text().strip()

needs_cmake = pytest.mark.skipif(not shutil.which("cmake"), reason="cmake is not on PATH")
needs_library = pytest.mark.skipif(
    not (LIBRARY.exists() and shutil.which("readelf")), reason="needs a build with nvcc, and readelf"
)


def output_of(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.fixture
def source(tmp_path):
    pytest.importorskip("setuptools", minversion="77")
    products = shutil.ignore_patterns(".*", "build", "dist", "*.so", "*.egg-info", "__pycache__")
    return shutil.copytree(ROOT, tmp_path / "source", ignore=products)


def build_hook(source, hook, *arguments, **environment):
    """Calls the build backend as pip does, by default with an empty PATH and so without nvcc."""
    script = f"import json, setuptools.build_meta as backend; print(json.dumps(backend.{hook}(*{arguments})))"
    libraries = {"LD_LIBRARY_PATH": os.environ.get("LD_LIBRARY_PATH", "")}  # some Pythons need it to start
    output = output_of(
        sys.executable,
        "-c",
        script,
        cwd=source,
        env={"PATH": "", "CUDA_VISIBLE_DEVICES": ""} | libraries | environment,
    )
    return json.loads(output.splitlines()[-1])


@pytest.fixture
def toolkit(tmp_path):
    nvcc = tmp_path / "cuda/bin/nvcc"
    nvcc.parent.mkdir(parents=True)
    nvcc.touch(0o755)
    return tmp_path / "cuda"


def test_without_nvcc_the_build_downloads_nothing_more(source):
    assert build_hook(source, "get_requires_for_build_wheel") == []


@pytest.mark.parametrize(("variable", "tail"), [("PATH", "bin"), ("CUDA_HOME", ""), ("CUDACXX", "bin/nvcc")])
def test_with_nvcc_the_build_asks_for_torch_and_cutlass(source, toolkit, variable, tail):
    requirements = build_hook(source, "get_requires_for_build_wheel", **{variable: str(toolkit / tail)})
    assert CUTLASS_PIN in requirements
    assert any(requirement.startswith("torch==") for requirement in requirements)


def test_settings_remove_build_requirements(source, toolkit):
    hook = "get_requires_for_build_wheel"
    assert build_hook(source, hook, CUDA_HOME=str(toolkit), FP8BLK_CUDA_ARCHS="none") == []
    requirements = build_hook(source, hook, CUDA_HOME=str(toolkit), FP8BLK_CUTLASS_DIR="cutlass")
    assert "ninja" in requirements and CUTLASS_PIN not in requirements


def modules_in(folder):
    return {path.relative_to(folder) for path in folder.rglob("*.py")}


def test_a_wheel_built_without_nvcc_runs_the_cpu_ops(source, tmp_path):
    (source / "python/fp8blk/libfp8blk.so").write_text("left by an editable install")
    name = build_hook(source, "build_wheel", str(tmp_path))
    assert name == f"fp8blk-{fp8blk.__version__}-py3-none-any.whl"
    site = tmp_path / "site"
    with zipfile.ZipFile(tmp_path / name) as wheel:
        wheel.extractall(site)

    (distribution,) = importlib.metadata.distributions(path=[str(site)])
    assert [needed for needed in distribution.requires if "extra ==" not in needed] == ["torch>=2.10"]
    assert distribution.metadata.get_all("Provides-Extra") == [
        "deep-gemm",
        "flashinfer",
        "models",
        "plots",
        "triton",
    ]
    assert {entry.group: (entry.name, entry.value) for entry in distribution.entry_points} == {
        "console_scripts": ("fp8blk", "fp8blk._command:main"),
        "sglang.srt.plugins": ("fp8blk", "fp8blk.hosts._plugins:sglang"),
        "vllm.general_plugins": ("fp8blk", "fp8blk.hosts._plugins:vllm"),
    }
    assert "NVIDIA" in distribution.read_text("licenses/third_party/cutlass/LICENSE.txt")
    assert "Apache License" in distribution.read_text("licenses/LICENSE")
    assert (site / "fp8blk/py.typed").exists()
    assert modules_in(site) == modules_in(source / "python")

    script = (
        "import torch, fp8blk; x = torch.ones(4, 128);"
        "print(fp8blk.__file__, fp8blk.build_info()['cuda'],"
        "      fp8blk.linear(x.bfloat16(), *fp8blk.quantize_weight(x))[0, 0].item())"
    )
    assert output_of(sys.executable, "-c", script, cwd=site) == f"{site}/fp8blk/__init__.py False 128.0\n"


def test_the_source_distribution_has_all_that_the_build_reads(source, tmp_path):
    needed = {"setup.py", "pyproject.toml", "CMakeLists.txt", "LICENSE"}
    for folder in ("cmake", "csrc", "python", "third_party"):
        needed |= {str(path.relative_to(source)) for path in (source / folder).rglob("*") if path.is_file()}
    with tarfile.open(tmp_path / build_hook(source, "build_sdist", str(tmp_path))) as archive:
        assert needed <= {name.partition("/")[2] for name in archive.getnames()}


FAKE_BUILD = """
import ctypes, runpy, sys, setuptools

class Driver:
    def __init__(self, name):
        if not gpus:
            raise OSError(name)
    def cuInit(self, flags):
        return 0
    def cuDeviceGetCount(self, count):
        count._obj.value = len(gpus)
        return 0
    def cuDeviceComputeCapability(self, major, minor, device):
        major._obj.value, minor._obj.value = divmod(gpus[device], 10)

gpus, ctypes.CDLL, setuptools.setup = list(map(int, sys.argv[1:])), Driver, lambda **settings: None
names = runpy.run_path("setup.py")
print(names["CUDA_ARCHS"], names["count_jobs"](), sep=",")
"""


def archs_and_jobs(*gpus, **environment):
    """What setup.py chooses on a machine with these GPUs."""
    environment["LD_LIBRARY_PATH"] = os.environ.get("LD_LIBRARY_PATH", "")
    return output_of(sys.executable, "-c", FAKE_BUILD, *gpus, cwd=ROOT, env=environment).strip().split(",")


@pytest.mark.parametrize(
    ("gpus", "environment", "archs"),
    [
        ((), {}, "all"),
        (("90", "80", "90"), {}, "9.0"),
        (("103",), {"TORCH_CUDA_ARCH_LIST": "native"}, "10.3"),
        (("89",), {}, "none"),
        (("100",), {"TORCH_CUDA_ARCH_LIST": "7.5;8.0 9.0a+PTX,12.0"}, "9.0a"),
        ((), {"TORCH_CUDA_ARCH_LIST": "Ampere;Hopper;Blackwell"}, "10.0 9.0"),
        (("90",), {"TORCH_CUDA_ARCH_LIST": "8.6"}, "none"),
        (("90",), {"TORCH_CUDA_ARCH_LIST": "9.0", "FP8BLK_CUDA_ARCHS": "All"}, "all"),
    ],
)
def test_the_build_is_for_the_gpus_named_or_present(gpus, environment, archs):
    assert archs_and_jobs(*gpus, MAX_JOBS="3", **environment) == [archs, "3"]


def parse_archs(tmp_path, text, nvcc="13.0.88"):
    script = tmp_path / "parse.cmake"
    script.write_text(
        "cmake_policy(VERSION 3.18)\n"
        f'include("{ROOT}/cmake/cuda_archs.cmake")\n'
        f'fp8blk_parse_cuda_archs("{text}" {nvcc} archs)\n'
        'message(STATUS "${archs}")\n'
    )
    result = subprocess.run(["cmake", "-P", script], capture_output=True, text=True)
    return result.stdout.strip("- \n"), " ".join(result.stderr.split())


@needs_cmake
@pytest.mark.parametrize("text", ["90", "90a", "9.0", "9.0a", "sm_90a", "SM90", "9.0+PTX", "90, 9.0a;sm_90"])
def test_spellings_of_an_architecture(tmp_path, text):
    assert parse_archs(tmp_path, text) == ("90a", "")


@needs_cmake
@pytest.mark.parametrize(
    ("text", "nvcc", "archs"),
    [
        ("", "13.0", "90a;100f"),
        ("all", "12.9.41", "90a;100f"),
        ("all", "12.8.93", "90a;100a"),
        ("10.0 9.0", "13.0", "90a;100f"),
        ("10.3", "13.0", "100f"),
        ("sm_100a", "13.0", "100a"),
        ("10.3a 10.0a", "13.0", "100f"),
    ],
)
def test_blackwell_is_built_for_its_whole_family_where_nvcc_can(tmp_path, text, nvcc, archs):
    assert parse_archs(tmp_path, text, nvcc) == (archs, "")


@needs_cmake
@pytest.mark.parametrize("nvcc", ["12.4.131", "12.6"])
def test_what_a_toolkit_lacks_is_left_out(tmp_path, nvcc):
    archs, warning = parse_archs(tmp_path, "", nvcc)
    assert archs == "90a" and "cannot compile for sm_100, which is left out" in warning


@needs_cmake
@pytest.mark.parametrize(
    ("text", "nvcc", "words"),
    [
        ("90a;8.9", "13.0", "FP8BLK_CUDA_ARCHS has '8.9', but there are kernels only for 90, 100 and 103"),
        ("hopper", "13.0", "FP8BLK_CUDA_ARCHS has 'hopper'"),
        ("10.3", "12.8", "can compile for none of '10.3'"),
        ("", "12.1", "the kernels need 12.4 or newer"),
    ],
)
def test_a_build_without_kernels_is_a_plain_error(tmp_path, text, nvcc, words):
    archs, message = parse_archs(tmp_path, text, nvcc)
    assert not archs and words in message


@pytest.mark.skipif(PACKAGE.is_relative_to(ROOT / "python"), reason="fp8blk is not installed from a wheel")
def test_the_installed_wheel_serves_every_python_and_the_glibc_of_its_tag():
    distribution = importlib.metadata.distribution("fp8blk")
    assert distribution.version == fp8blk.__version__
    platform = rf"(?:linux|manylinux_2_(\d+))_{os.uname().machine}" if fp8blk.build_info()["cuda"] else "any"
    tags = re.findall(r"Tag: (\S+)", distribution.read_text("WHEEL"))
    assert tags and all(re.fullmatch(f"py3-none-{platform}", tag) for tag in tags)
    for claimed in re.findall(r"manylinux_2_(\d+)", " ".join(tags)):  # a plain linux tag claims none
        needed = re.findall(r"GLIBC_2\.(\d+)", output_of("readelf", "--version-info", LIBRARY))
        assert max(map(int, needed)) <= int(claimed)


def test_the_package_is_under_30_megabytes_before_compression():
    files = [path for path in PACKAGE.rglob("*") if path.is_file() and path.suffix != ".pyc"]
    assert sum(path.stat().st_size for path in files) < 30e6


@needs_library
def test_the_library_needs_nothing_from_the_build_machine():
    dynamic = output_of("readelf", "--dynamic", LIBRARY)
    assert not re.search("RPATH|RUNPATH", dynamic)
    needed = set(re.findall(r"\(NEEDED\).*\[([^.]+)\.so", dynamic))
    system = {"libc", "libdl", "libgcc_s", "libm", "libpthread", "librt", "libstdc++"}
    assert {name for name in needed - system if not name.startswith("ld-linux")} == {"libtorch_cpu"}


@needs_library
def test_this_torch_has_the_constructor_of_its_out_of_memory_error():
    """Without it the library would quietly raise a RuntimeError instead."""
    c10 = ctypes.CDLL(str(Path(torch.__file__).parent / "lib/libc10.so"))
    (constructor,) = re.findall(r'"(_ZN3c10\w+)"', (ROOT / "csrc/ops/out_of_memory.cpp").read_text())
    assert hasattr(c10, constructor)


@needs_library
def test_the_library_uses_only_the_stable_abi_and_exports_only_its_own_functions():
    imported = output_of("nm", "--dynamic", "--demangle", "--undefined-only", LIBRARY)
    assert "aoti_torch_" in imported
    assert not re.findall(r"\b(?:at|c10|torch)::.*|\bPy[A-Z].*", imported)
    exported = output_of("nm", "--dynamic", "--defined-only", LIBRARY).split()[2::3]
    called = re.findall(r"\.(fp8blk_\w+)", (PACKAGE / "_library.py").read_text())
    assert set(exported) == set(called)
