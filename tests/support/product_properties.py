"""Holds a product of a given size to the oracle, between guard bands, with all else drawn by hypothesis."""

import itertools

import torch
from hypothesis import strategies as st

import fp8blk
from support import oracle
from support.guard_bands import guarded
from support.operands import random_operand, random_pair, spoil
from support.oracle import assert_product
from support.strategies import all_laid_out, exponent_dtypes, floats, scale_dtypes, scale_formats, seed_torch


def _bias(data, shape, device):
    dtype = data.draw(st.none() | floats, label="bias")
    return dtype and (torch.randn(shape, device=device) * 10).to(dtype)


def _pair(data, a_shape, w_shape, block_size, device, storages=scale_dtypes):
    seed_torch(data)
    dtypes = data.draw(st.tuples(storages, storages), label="scale dtypes")
    return random_pair(a_shape, w_shape, device, block_size, dtypes)


def _multiply(data, function, a, w, block_size, **others):
    out_dtype = data.draw(floats, label="out_dtype")
    operands = {"a": a.codes, "a_scales": a.scales, "w": w.codes, "w_scales": w.scales} | others
    out = guarded(function, all_laid_out(data, operands) | {"block_size": block_size, "out_dtype": out_dtype})
    assert out.shape == (*a.codes.shape[:-1], w.codes.shape[-2])
    assert out.dtype == out_dtype and out.is_contiguous()
    return out


def check_gemm(data, m, n, k, block_size, device, exponents=False):
    """With `exponents`, all scales are stored as exponent bytes, as in MXFP8."""
    a, w = _pair(data, (m, k), (n, k), block_size, device, exponent_dtypes if exponents else scale_dtypes)
    bias = _bias(data, n, device)
    assert_product(_multiply(data, fp8blk.gemm, a, w, block_size, bias=bias), a.values, w.values, bias)


def check_linear(data, m, n, k, block_size, device, exponents=False, as_planned=False):
    """`as_planned` keeps to the tokens that the planner is asked about: 16 bits wide, in aligned rows."""
    seed_torch(data)
    dtype = data.draw(st.sampled_from((torch.bfloat16, torch.float16)) if as_planned else floats, label="x")
    x = (torch.randn(m, k, device=device) * torch.randn(m, 1, device=device).exp()).to(dtype)
    scale_dtype = data.draw(exponent_dtypes if exponents else scale_dtypes, label="scale dtype")
    w = random_operand(n, k, device=device, block_size=block_size, scale_dtype=scale_dtype)
    bias, scale_format = _bias(data, n, device), "ue8m0" if exponents else data.draw(scale_formats)
    arguments = {"x": x, "w": w.codes, "w_scales": w.scales, "bias": bias}
    arguments = all_laid_out(data, arguments, but=["x"] if as_planned else [])
    out = guarded(fp8blk.linear, arguments | {"block_size": block_size, "scale_format": scale_format})
    groups = (1, block_size[1])
    assert out.dtype == dtype
    assert_product(
        out, oracle.values(*oracle.quantize(x, groups, scale_format != "fp32"), groups), w.values, bias
    )


def check_bmm(data, m, batches, n, k, block_size, device):
    a, w = _pair(data, (m, batches, k), (batches, n, k), block_size, device)
    bias = _bias(data, (batches, n), device)
    out = _multiply(data, fp8blk.bmm, a, w, block_size, bias=bias)
    for g in range(batches):
        assert_product(
            out[:, g], a.values[:, g], w.values[g], None if bias is None else bias[g], f"batch {g}"
        )


def check_grouped_gemm(data, counts, n, k, block_size, device):
    ends = list(itertools.accumulate(counts))
    m = ends[-1] + data.draw(st.integers(0, 3), label="dead rows")
    a, w = _pair(data, (m, k), (len(counts), n, k), block_size, device)
    spoil(a, slice(ends[-1], None))
    offsets = torch.tensor(ends, dtype=torch.int32, device=device)
    out = _multiply(data, fp8blk.grouped_gemm, a, w, block_size, offsets=offsets)
    for e, (start, stop) in enumerate(itertools.pairwise([0, *ends])):
        assert_product(out[start:stop], a.values[start:stop], w.values[e], note=f"expert {e}")


def check_masked_gemm(data, counts, n, k, block_size, device):
    m = max(counts) + data.draw(st.integers(0, 3), label="dead rows")
    a, w = _pair(data, (len(counts), m, k), (len(counts), n, k), block_size, device)
    masked_m = torch.tensor(counts, dtype=torch.int32, device=device)
    spoil(a, torch.arange(m, device=device) >= masked_m[:, None])
    hint = data.draw(st.sampled_from((m, None, 1, 1000)), label="expected_m")
    out = _multiply(data, fp8blk.masked_gemm, a, w, block_size, masked_m=masked_m, expected_m=hint)
    for e, live in enumerate(counts):
        assert_product(out[e, :live], a.values[e, :live], w.values[e], note=f"expert {e}")
