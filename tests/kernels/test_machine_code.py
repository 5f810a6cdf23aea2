"""What ptxas made of the GEMMs. Small edits to the source can cost a tenth of the speed with no warning."""

import functools
import os
import re
import subprocess
import sysconfig
from pathlib import Path

import pytest

import fp8blk
from support import machine_code

LIBRARY = Path(fp8blk.__file__).parent / "libfp8blk.so"
TOOLS = Path(sysconfig.get_path("platlib")) / "nvidia" / "cu13" / "bin"
PARAMETERS_AT = 0x210  # in sm90's first constant bank
GENERAL = r"_ZN6fp8blk4sm903fp811gemm_kernelINS1_6TraitsILi(\d+)E"
SPECIALIZED = r"_ZN6fp8blk4sm903fp823specialized_gemm_kernelINS1_6TraitsILi(\d+)E"

pytestmark = pytest.mark.skipif(
    not (LIBRARY.exists() and (TOOLS / "cuobjdump").exists() and (TOOLS / "nvdisasm").exists()),
    reason="needs a build with nvcc, and the packages nvidia-cuda-cuobjdump and nvidia-cuda-nvdisasm",
)


# In the order of sm100::Variant.
SM100_VARIANTS = ("few tokens", "one SM", "two SMs", "row scales", "fine groups", "MXFP8")


def cuobjdump(architecture, *options):
    targets = [target for target in fp8blk.build_info()["cuda_archs"] if target[:-1] == architecture[:-1]]
    if not targets:
        pytest.skip(f"fp8blk was built without {architecture}")
    environment = os.environ | {"PATH": f"{TOOLS}{os.pathsep}{os.environ['PATH']}"}
    command = [TOOLS / "cuobjdump", *options, "-arch", f"sm_{targets[0]}", LIBRARY]
    return subprocess.check_output(command, text=True, env=environment)


@functools.cache
def kernel_names(architecture):
    return set(re.findall(r"Function (\S+):", cuobjdump(architecture, "-res-usage")))


def listings(architecture, names):
    """The machine code of each of the kernels, by its name."""
    functions = cuobjdump(architecture, "-sass", "-fun", ",".join(names)).split("Function : ")[1:]
    assert len(functions) == len(names) > 0
    return {text.split()[0]: text for text in functions}


def variants(architecture, pattern):
    """The instructions of the kernels whose names match, by the number in the name."""
    numbers = {
        name: int(match[1]) for name in kernel_names(architecture) if (match := re.match(pattern, name))
    }
    assert numbers and len(set(numbers.values())) == len(numbers)
    # Only some variants have a specialized form.
    assert pattern == SPECIALIZED or sorted(numbers.values()) == list(range(len(numbers)))
    return {
        numbers[name]: re.findall(r"/\*[0-9a-f]{4,}\*/\s+(.*?);", text)
        for name, text in listings(architecture, numbers).items()
    }


@pytest.fixture(scope="module", params=[GENERAL, SPECIALIZED], ids=["general", "specialized"])
def kernels(request):
    return variants("90a", request.param)


@pytest.fixture(scope="module")
def sm100_kernels():
    found = variants("100a", r"_ZN6fp8blk5sm10011gemm_kernelILNS0_7VariantE(\d+)E")
    return dict(zip(SM100_VARIANTS, map(found.get, range(len(found))), strict=True))


def mainloop(instructions):
    wgmmas = [index for index, text in enumerate(instructions) if "QGMMA" in text]
    return instructions[wgmmas[0] : wgmmas[-1] + 1]


def count(instructions, word):
    return sum(word in text for text in instructions)


def test_no_variant_spills(kernels):
    assert [variant for variant, code in kernels.items() if count(code, "STL") + count(code, "LDL")] == []


def test_a_block_of_wgmmas_is_awaited_once(kernels):
    """Or once for each of its parts, which follow the registers in a variant's row."""
    table = (Path(__file__).parents[2] / "csrc/sm90/fp8_gemm/plan/variants.h").read_text()
    parts = [int([*row.split(","), 1][6]) for row in re.findall(r"\{Kind::\w+,(.*)\},", table)]
    for variant, code in kernels.items():
        assert parts[variant] * count(code, "QGMMA") >= 3 * count(code, "WARPGROUP.DEPBAR"), variant


def test_descriptors_stay_in_uniform_registers(kernels):
    """When ptxas loses sight of a warp's convergence, it moves four words for each wgmma."""
    for variant, code in kernels.items():
        assert count(mainloop(code), "R2UR") < 2 * count(code, "QGMMA"), variant


def test_specialized_kernels_read_few_lines_of_the_constant_cache():
    """A CTA waits for each. Unless its arguments stay constants and parameters, such a kernel reads more."""
    for variant, code in variants("90a", SPECIALIZED).items():
        offsets = {int(text, 16) for text in re.findall(r"c\[0x0\]\[(0x\w+)\]", " ".join(code))}
        assert 1 <= len({offset // 64 for offset in offsets if offset >= PARAMETERS_AT}) <= 5, variant


def test_the_mxfp8_kernels_neither_spill_nor_await_each_wgmma():
    found = variants("90a", r"_ZN6fp8blk4sm905mxfp812mxfp8_kernelINS1_6TraitsILi(\d+)E")
    for variant, code in found.items():
        assert count(code, "STL") + count(code, "LDL") == 0, variant
        batch = 2 if variant == max(found) else 4  # the last variant takes weights upconverted by a pass
        # Only the wait after the loop leaves no wgmma running.
        waits = [text.split()[-1] for text in code if "WARPGROUP.DEPBAR" in text]
        assert waits.count("0x0") == 1 and count(code, "HGMMA") == batch * (len(waits) - 1) > 0, variant


def test_the_fused_experts_neither_spill_nor_await_each_wgmma():
    names = [name for name in kernel_names("90a") if "fused_experts" in name]
    assert len(names) == 5
    for name, text in listings("90a", names).items():
        code = text.splitlines()
        assert count(code, "STL") + count(code, "LDL") <= (0 if "StagedScales" in name else 2), name
        assert count(code, "QGMMA") >= 2 * count(code, "WARPGROUP.DEPBAR"), name


def test_the_chain_neither_spills_nor_awaits_each_wgmma():
    for text in listings("90a", [name for name in kernel_names("90a") if "run_chain" in name]).values():
        code = text.splitlines()
        assert count(code, "STL") + count(code, "LDL") == 0
        assert (count(code, "QGMMA"), count(code, "WARPGROUP.DEPBAR")) == (8, 1)


def test_the_weight_gradient_neither_spills_nor_awaits_each_wgmma():
    (name,) = (name for name in kernel_names("90a") if "weight_gradient_kernel" in name)
    code = cuobjdump("90a", "-sass", "-fun", name).splitlines()
    assert count(code, "STL") + count(code, "LDL") == 0
    assert count(code, "QGMMA") == 12 and count(code, "WARPGROUP.DEPBAR") <= 4


def test_the_mxfp4_kernels_keep_their_sums_in_registers_and_await_wgmmas_together():
    found = variants("90a", r"_ZN6fp8blk4sm905mxfp410mxfp4_gemmINS1_6TraitsILi(\d+)E")
    for variant, code in found.items():
        assert count(mainloop(code), "STL") + count(mainloop(code), "LDL") == 0, variant
        batch = 2 if variant == max(found) else 4  # the last variant has fine groups
        assert count(code, "QGMMA") >= batch * count(code, "WARPGROUP.DEPBAR") > 0, variant


@pytest.mark.parametrize("kernel", ["6decode12mxfp4_decode", "7prefill13mxfp4_prefill", "13mxfp4_experts"])
def test_the_mxfp4_kernels_for_few_and_many_rows_do_so_too(kernel):
    for name, text in listings("90a", [name for name in kernel_names("90a") if kernel in name]).items():
        code = text.splitlines()
        assert count(mainloop(code), "STL") + count(mainloop(code), "LDL") == 0, name
        assert count(code, "QGMMA") == 4 * count(code, "WARPGROUP.DEPBAR") > 0, name


def test_no_buffer_of_scales_is_freed_before_it_has_been_read():
    """An arrival overtakes loads, which then get the next copy's scales: see `warp_arrive_after`."""
    names = [
        name
        for name in kernel_names("90a")
        if re.search("^_ZN6fp8blk.*(gemm|mxfp8)_kernel|fused_experts|run_chain", name)
        and "5stock" not in name
    ]
    early = []
    for name, text in listings("90a", names).items():
        code = machine_code.decoded(text)
        end_of_math = max(address for address, each in code.items() if "WARPGROUP.DEPBAR" in each.text)
        # A reduction frees a stage of codes, whose wgmmas have ended; the loads then are for the next one.
        # An arrival that announces bytes, and so lacks A1T0, frees nothing.
        early += [
            (name, hex(arrival))
            for load, arrival in machine_code.arrivals_ahead_of_loads(code)
            if load < end_of_math and "TRANS64.A1T0" in code[arrival].text
        ]
    assert early == []


def test_the_quantizers_fence_before_tma_refills_their_values():
    streaming = [name for name in kernel_names("90a") if "stream_tokens" in name]
    for text in listings("90a", streaming).values():
        code = [each.text for each in machine_code.decoded(text).values()]
        last_load = max(index for index, each in enumerate(code) if "UTMALDG" in each)
        last_read = max(index for index, each in enumerate(code[:last_load]) if "LDS" in each)
        assert count(code[last_read:last_load], "FENCE.VIEW.ASYNC") == 1


def test_only_the_gemms_differ_between_architectures():
    """The quantizers and moe's small kernels are there for both, and neither has the other's products."""

    def shared(architecture, own):
        # nvcc's names for unnamed namespaces are the same in each architecture's pass.
        return {name for name in kernel_names(architecture) if not re.search(own, name)}

    both = shared("100a", "^_ZN6fp8blk5sm100")
    assert both == shared("90a", "^_ZN6fp8blk4sm90")
    assert any("quantize" in name for name in both) and any("sort_slots" in name for name in both)


def test_sm100_kernels_spill_two_words_at_most(sm100_kernels):
    """Only the kernel for fine groups does, and only when it is compiled for the whole family."""
    for name, code in sm100_kernels.items():
        places = {text.partition("[")[2].partition("]")[0] for text in code if re.search("STL|LDL", text)}
        assert places <= ({"R1", "R1+0x4"} if name == "fine groups" else set()), name


@pytest.mark.parametrize("name", SM100_VARIANTS)
def test_sm100_kernels_use_tcgen05(sm100_kernels, name):
    """Compiled for another target, CUTLASS puts breakpoints in place of these and says nothing."""
    code, paired, block_scaled = sm100_kernels[name], name == "two SMs", name == "MXFP8"
    mmas = [text for text in code if "UTCQMMA" in text]  # tcgen05.mma, on 32 of a stage's 128 values of K
    assert len(mmas) == 4 and all((".2CTA" in text) == paired for text in mmas)
    assert all(bool(re.search(r"idesc\[\w+\], tmem", text)) == block_scaled for text in mmas)
    assert bool(count(code, "UTCCP")) == block_scaled  # tcgen05.cp, of scales to tensor memory
    assert count(code, "LDTM") and count(code, "UTCBAR") and count(code, "UTMALDG")  # .ld, .commit and TMA


@pytest.mark.parametrize("name", SM100_VARIANTS)
def test_sm100_kernels_wait_for_their_table_of_groups(sm100_kernels, name):
    first = next(text for text in sm100_kernels[name] if re.search(r"ACQBULK|\bLDG?\.|\bBRA\b", text))
    assert first.split() == ["ACQBULK"]  # griddepcontrol.wait


@pytest.mark.parametrize("name", SM100_VARIANTS[:-1])
def test_sm100_warpgroups_share_the_registers_that_there_are(sm100_kernels, name):
    """One that asks for more waits for ever."""
    at_launch = 65536 // (3 * 128) // 8 * 8
    (lowered,), (raised,) = (
        {int(text.split()[-1], 16) for text in sm100_kernels[name] if f"USETMAXREG.{change}" in text}
        for change in ("DEALLOC", "TRY_ALLOC")
    )
    assert 2 * lowered + raised <= 3 * at_launch
