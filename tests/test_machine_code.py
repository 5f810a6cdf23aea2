"""What ptxas made of the GEMM. Small edits to the source can cost a tenth of its speed with no warning."""

import os
import re
import subprocess
import sysconfig
from pathlib import Path

import pytest

import fp8blk

LIBRARY = Path(fp8blk.__file__).parent / "libfp8blk.so"
TOOLS = Path(sysconfig.get_path("platlib")) / "nvidia" / "cu13" / "bin"

pytestmark = pytest.mark.skipif(
    not (LIBRARY.exists() and (TOOLS / "cuobjdump").exists() and (TOOLS / "nvdisasm").exists()),
    reason="needs a build with nvcc, and the packages nvidia-cuda-cuobjdump and nvidia-cuda-nvdisasm",
)


@pytest.fixture(scope="module")
def kernels():
    """Each variant's instructions."""
    environment = os.environ | {"PATH": f"{TOOLS}{os.pathsep}{os.environ['PATH']}"}
    dump = subprocess.check_output([TOOLS / "cuobjdump", "-sass", LIBRARY], text=True, env=environment)
    found = {}
    for function in dump.split("Function : ")[1:]:
        if variant := re.match(r"_ZN6fp8blk4sm9011gemm_kernelINS0_6TraitsILi(\d+)E", function):
            found[int(variant[1])] = re.findall(r"/\*[0-9a-f]{4,}\*/\s+(.*?);", function)
    assert found and sorted(found) == list(range(len(found)))
    return found


def mainloop(instructions):
    wgmmas = [index for index, text in enumerate(instructions) if "QGMMA" in text]
    return instructions[wgmmas[0] : wgmmas[-1] + 1]


def count(instructions, word):
    return sum(word in text for text in instructions)


def test_no_variant_spills(kernels):
    assert [variant for variant, code in kernels.items() if count(code, "STL") + count(code, "LDL")] == []


def test_a_block_of_wgmmas_is_awaited_once(kernels):
    """Only the variants for fine groups promote after each one."""
    ratios = [count(code, "QGMMA") / count(code, "gsb0") for code in kernels.values()]
    assert sum(ratio < 1.9 for ratio in ratios) <= 2


def test_descriptors_stay_in_uniform_registers(kernels):
    """When ptxas loses sight of a warp's convergence, it moves four words for each wgmma."""
    for variant, code in kernels.items():
        assert count(mainloop(code), "R2UR") < 2 * count(code, "QGMMA"), variant
