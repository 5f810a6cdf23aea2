"""The Triton kernels compile for their GPUs, fit them, and are compiled once for a band of M."""

import pytest
import torch

triton = pytest.importorskip("triton")

from fp8blk._backends.triton import BACKEND as TRITON  # noqa: E402
from fp8blk._backends.weight_only import BACKEND as WEIGHT_ONLY  # noqa: E402
from support.triton_targets import GPUS, call, compiling_for  # noqa: E402

# Each GPU's backend, and an instruction that shows its tensor cores at work on the right type.
PRODUCTS = {
    "sm80": (WEIGHT_ONLY, "mma.sync.aligned.m16n8k16"),
    "sm86": (WEIGHT_ONLY, "mma.sync.aligned.m16n8k16"),
    "sm89": (TRITON, "f32.e4m3.e4m3.f32"),
    "sm120": (TRITON, "f32.e4m3.e4m3.f32"),
    "gfx942": (TRITON, "_fp8_fp8"),
}


def assembly(kernel):
    return kernel.asm["ptx" if "ptx" in kernel.asm else "amdgcn"]


def assert_fit(kernels, gpu):
    assert kernels and max(kernel.metadata.shared for kernel in kernels) <= GPUS[gpu][2]


@pytest.mark.slow
@pytest.mark.parametrize("gpu", PRODUCTS)
def test_products_compile_and_fit(gpu):
    backend, instruction = PRODUCTS[gpu]
    with compiling_for(gpu) as kernels:
        for m in (16, 32, 512, 4096):
            call(backend, "linear", m)
        call(backend, "gemm", 4096, block_size=(1, 128))
        call(backend, "bmm", 16, k=7200, block_size=(1, 32), packed=True)
        call(backend, "linear", 16, block_size=(1, 32), packed=True, mxfp4=True)
        call(backend, "masked_gemm", 512)
        call(backend, "moe", 16, n=2048)
    assert_fit(kernels, gpu)
    assert all(instruction in assembly(kernel) for kernel in kernels if kernel.name == "multiply_tiles")


@pytest.mark.slow
@pytest.mark.parametrize("m", [16, 32, 512, 4096])
def test_float32_activations_fit_the_least_shared_memory(m):
    with compiling_for("sm86") as kernels:
        call(WEIGHT_ONLY, "linear", m, block_size=(1, 128), dtype=torch.float32)
    assert_fit(kernels, "sm86")


@pytest.mark.slow
@pytest.mark.parametrize("gpu", ["sm80", "sm89", "sm120", "gfx942"])
def test_quantizers_compile_and_round_once(gpu):
    with compiling_for(gpu) as kernels:
        call(TRITON, "quantize", 16, packed=True)
        call(TRITON, "silu_mul_quantize", 16)
        call(TRITON, "rms_norm_quantize", 16, block_size=(1, -1))
    assert_fit(kernels, gpu)
    # An approximate quotient, a flushed subnormal or a detour through fp16 would change the bytes.
    for inexact in ("div.full", "div.approx", ".ftz", "e4m3x2.f16x2"):
        assert inexact not in assembly(kernels[0])


@pytest.mark.parametrize(
    "band", [(1, 2, 3, 4, 7, 15, 16), (33, 48, 64, 127, 512), (513, 1025, 4096, 10**6)], ids=max
)
@pytest.mark.parametrize(("n", "k"), [(576, 7168), (100, 200), (7168, 2048)])
@pytest.mark.parametrize("backend", [TRITON, WEIGHT_ONLY], ids=["triton", "weight_only"])
def test_a_band_of_m_is_compiled_once(monkeypatch, backend, n, k, band):
    def kernels_for(m):
        asked = set()

        def note_and_skip(key, fn, **_):
            asked.add((fn.name, key))
            return True

        monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", note_and_skip)
        with compiling_for("sm90"):
            for op in backend.kernels:
                call(backend, op, m, n, k)
        return asked

    first = kernels_for(band[0])
    assert first
    for m in band[1:] + ((17, 32) if backend is TRITON and band[0] == 1 else ()):
        assert kernels_for(m) == first, m
