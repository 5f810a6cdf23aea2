"""Stand-ins for DeepGEMM and FlashInfer, which insist on their layouts and compute with the reference. With
them the CPU can test how those two backends lay out operands."""

import sys
from importlib.machinery import ModuleSpec
from types import SimpleNamespace

import torch

import fp8blk
from fp8blk.hosts import deep_gemm


def assert_laid_out(codes, scales, a_scale_a_row):
    assert codes.is_contiguous() and codes.data_ptr() % 16 == 0 and scales.dtype == torch.float32
    in_tma_layout = deep_gemm.get_mn_major_tma_aligned_tensor(scales) is scales
    assert in_tma_layout if a_scale_a_row else scales.is_contiguous()


def on_the_reference(function):
    def call(a, b, d, *arguments, **keywords):
        assert_laid_out(*a, True)
        assert_laid_out(*b, "recipe" in keywords)
        assert d.dtype == (torch.float32 if "recipe" in keywords else torch.bfloat16)
        assert "recipe" not in keywords or len(d) > 32
        with fp8blk.config("reference"):
            function(a, b, d, *arguments, **keywords)
        return d

    return call


def contiguous(a, b, d, ids):
    blocks = ids.view(-1, 128)
    assert ((blocks == blocks[:, :1]) | (blocks == -1)).all()
    deep_gemm.m_grouped_fp8_gemm_nt_contiguous(a, b, d, ids)


def masked(a, b, d, masked_m, expected_m):
    assert d.shape[1] % 128 == 0 and expected_m > 0
    deep_gemm.m_grouped_fp8_gemm_nt_masked(a, b, d, masked_m, expected_m)


dense = on_the_reference(deep_gemm.fp8_gemm_nt)


def flashinfer_gemm(a, w, a_scales, w_scales):
    return dense((a, a_scales), (w, w_scales), a.new_empty((len(a), len(w)), dtype=torch.bfloat16))


MODULES = {
    "deep_gemm": {
        "fp8_gemm_nt": dense,
        "m_grouped_fp8_gemm_nt_contiguous": on_the_reference(contiguous),
        "fp8_m_grouped_gemm_nt_masked": on_the_reference(masked),
        "get_mk_alignment_for_contiguous_layout": lambda: 128,
    },
    "flashinfer": {},
    "flashinfer.gemm": {"fp8_blockscale_gemm_sm90": flashinfer_gemm},
}


def install(monkeypatch):
    monkeypatch.setattr("fp8blk._backends.peers.architecture", lambda device: "sm90")
    for name, functions in MODULES.items():
        monkeypatch.setitem(sys.modules, name, SimpleNamespace(__spec__=ModuleSpec(name, None), **functions))
