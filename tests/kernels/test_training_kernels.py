"""The native kernels of the backward pass, against the reference on the same tensors."""

import pytest
import torch

import fp8blk
from support.gradients import error, normal
from support.launches import launched_by
from support.oracle import assert_same_bits

pytestmark = pytest.mark.gpu
ops = torch.ops.fp8blk
DTYPES = [torch.bfloat16, torch.float16, torch.float32]
COUNTS = [0, 130, 0, 1, 128, 127, 0, 257, 0]


def native_and_reference(op, *arguments, **keywords):
    with fp8blk.config("native"):
        got = op(*arguments, **keywords)
    with fp8blk.config("reference"):
        return got, op(*arguments, **keywords)


def offsets_of(counts):
    return torch.tensor(counts, device="cuda").cumsum(0).int()


def live_blocks(counts):
    starts = [sum(counts[:e]) for e in range(len(counts))]
    return [
        start // 128 + e + block
        for e, (start, count) in enumerate(zip(starts, counts, strict=True))
        for block in range(-(-count // 128))
    ]


def uneven(*shape, dtype=torch.bfloat16):
    """Each row and each column has a size of its own, so that a misplaced scale shows."""
    rows, columns = (2 ** (6 * torch.rand(size, device="cuda") - 3) for size in shape[-2:])
    return (torch.randn(shape, device="cuda") * rows[:, None] * columns).to(dtype)


def layouts(x):
    yield x
    yield x.mT.contiguous().mT
    yield torch.cat([x[..., :1], x], -1)[..., 1:]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("shape", "scale_format"), [((256, 384), "fp32"), ((1, 1), "fp32"), ((301, 203), "pow2")]
)
def test_quantize_both(dtype, shape, scale_format):
    x = uneven(*shape, dtype=dtype)
    x[130:, 128:][:128, :128], x[5:6, 7:8], x[9:10, 140:141] = -0.0, float("nan"), float("inf")
    for source in layouts(x):
        results = native_and_reference(ops._quantize_both, source, None, None, True, True, scale_format)
        for got, expected in zip(*results, strict=True):
            assert_same_bits(got, expected)


@pytest.mark.parametrize("counts", [COUNTS, [3] * 300])
def test_quantize_both_by_expert(counts):
    x, rows, blocks = uneven(200, 264), sum(counts), live_blocks(counts)
    index = torch.randint(200, (rows + 9,), device="cuda")
    got, expected = native_and_reference(ops._quantize_both, x, index, offsets_of(counts), True, True, "fp32")
    for part, live in enumerate([slice(rows), slice(rows), blocks, blocks]):
        assert_same_bits(got[part].float()[live], expected[part].float()[live])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("shape", "scale_format"), [((384, 256), "fp32"), ((3, 131, 260), "pow2")])
def test_weights(dtype, shape, scale_format):
    w = uneven(*shape, dtype=dtype)
    w[..., 130, 3] = float("inf")
    for plain, source in zip((True, False, True), layouts(w), strict=True):
        results = native_and_reference(ops._quantize_weight_both, source, plain, scale_format)
        for got, expected in zip(*results, strict=True):
            assert_same_bits(got, expected)
    for source in layouts(results[0][0].view(torch.uint8)):
        assert_same_bits(ops._transpose_codes(source.view(torch.float8_e4m3fn)), results[0][2])


@pytest.mark.parametrize("dtype", DTYPES[:2])
@pytest.mark.parametrize("swiglu", [(None, 1.0, 0.0), (1.5, 1.702, 1.0)])
def test_swiglu_gradient(dtype, swiglu):
    rows, blocks = sum(COUNTS), live_blocks(COUNTS)
    h, grad = normal(rows + 5, 512, device="cuda", dtype=dtype), uneven(rows + 5, 256, dtype=dtype)
    h[rows:], factors = float("nan"), torch.randn(rows + 5, device="cuda")
    arguments = (h, grad, factors, offsets_of(COUNTS), *swiglu, True, "fp32")
    got, expected = (
        [
            fp8blk.dequantize(*results[:2], dtype=torch.float32)[:rows],
            *((results[i].float() * results[i + 1][..., None])[blocks] for i in (2, 4)),
            results[6][:, :rows],
        ]
        for results in native_and_reference(ops._swiglu_gradient, *arguments)
    )
    # The sigmoids differ in their last bits, so a few values round the other way.
    assert all(error(*pair) < 2e-3 for pair in zip(got, expected, strict=True))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("columns", [256, 37])
def test_sum_slots(dtype, columns):
    places = torch.randint(-3, 53, (33, 11), device="cuda", dtype=torch.int32)
    assert_same_bits(*native_and_reference(ops._sum_slots, uneven(50, columns, dtype=dtype), places))


def operands(tokens, n, k, offsets=None):
    a, b = (
        ops._quantize_both(uneven(tokens, size), None, offsets, False, True, "fp32")[2:] for size in (n, k)
    )
    return *a, *b, offsets


@pytest.mark.parametrize(
    ("n", "k", "counts"),
    [
        (1, 1, 1),
        (200, 72, 129),
        (259, 397, 384),
        (2304, 2176, 1664),
        (520, 392, COUNTS),
        (256, 256, [5] * 300),
        (259, 397, 4000),
        (1024, 1024, 8192),
        (4864, 896, 4096),
        (3000, 3070, 4000),
        (2304, 1100, [700, 0, 5000]),
        (136, 264, [0, 9000, 130, 3000]),
    ],
)
def test_weight_gradient(n, k, counts):
    is_dense = isinstance(counts, int)
    arguments = operands(counts, n, k) if is_dense else operands(sum(counts), n, k, offsets_of(counts))
    got, expected = native_and_reference(ops._weight_gradient, *arguments, out_dtype=torch.float32)
    assert error(got, expected) < 5e-4
    with fp8blk.config(batch_invariant=True):
        unsplit = ops._weight_gradient(*arguments, out_dtype=torch.float32)
    assert error(got, unsplit) < 1e-6
    for num_sms in (5, 22):
        with fp8blk.config(num_sms=num_sms):
            assert error(ops._weight_gradient(*arguments, out_dtype=torch.float32), unsplit) < 1e-6
    for dtype in DTYPES:
        assert_same_bits(ops._weight_gradient(*arguments, out_dtype=dtype), got.to(dtype))
        for num_sms in (1, 7):
            with fp8blk.config(batch_invariant=True, num_sms=num_sms):
                assert_same_bits(ops._weight_gradient(*arguments, out_dtype=dtype), unsplit.to(dtype))
    for total in layouts(torch.randn_like(got)):
        expected = total + got
        ops._add_weight_gradient(total, *arguments)
        assert_same_bits(total, expected)


@pytest.mark.parametrize(("size", "is_split"), [(1024, True), (3072, True), (4096, False)])
def test_tokens_are_split_where_the_last_wave_would_leave_most_sms_idle(size, is_split):
    if torch.cuda.get_device_properties().multi_processor_count != 132:
        pytest.skip("the sizes are for 132 SMs")
    arguments = operands(8192, size, size)
    names = launched_by([lambda: ops._weight_gradient(*arguments)])
    assert any("sum_splits" in name for name in names) == is_split


@pytest.mark.parametrize("backend", ["native", "triton"])
def test_weight_gradient_of_experts_side_by_side(backend):
    a, a_scales, b, b_scales, _ = operands(640, 136, 264)
    along_rows = a.transpose(0, 1).contiguous().transpose(0, 1)
    with fp8blk.config(backend, batch_invariant=True):
        got = ops._weight_gradient(along_rows, a_scales, b, b_scales, offsets_of([256, 0, 384]), spaced=False)
        for e, blocks in enumerate([slice(0, 2), slice(2, 2), slice(2, 5)]):
            parts = (part[blocks] for part in (a, a_scales, b, b_scales))
            assert_same_bits(got[e], ops._weight_gradient(*parts, None))


def test_offsets_out_of_range_are_clamped():
    offsets = torch.tensor([-5, 2**31 - 1, 100, -(2**31), 900], device="cuda", dtype=torch.int32)
    assert not ops._weight_gradient(*operands(300, 128, 256, offsets))[[0, 2, 3]].any()


@pytest.mark.parametrize("scale_format", ["fp32", "ue8m0"])
def test_a_large_gemm_with_row_scales_takes_this_kernel_and_keeps_its_bits(scale_format):
    x, w = uneven(2100, 2176), fp8blk.quantize_weight(uneven(2056, 2176), (1, 128), scale_format=scale_format)
    a = fp8blk.quantize(x, scale_format=scale_format)
    with fp8blk.config(batch_invariant=True):
        got = fp8blk.gemm(*a, *w, block_size=(1, 128))
        for rows in (slice(0, 300), slice(2000, None)):
            assert_same_bits(got[rows], fp8blk.gemm(a[0][rows], a[1][rows], *w, block_size=(1, 128)))
        assert_same_bits(got, fp8blk.linear(x, *w, block_size=(1, 128), scale_format=scale_format))
    assert any(
        "weight_gradient" in name for name in launched_by([lambda: fp8blk.gemm(*a, *w, block_size=(1, 128))])
    )


def test_a_large_gather():
    x, index = uneven(500, 2056), torch.randint(500, (2**15 + 1,), device="cuda")
    gathered = ops._quantize_both(x, index, None, True, True, "fp32")
    for got, expected in zip(
        gathered, ops._quantize_both(x[index], None, None, True, True, "fp32"), strict=True
    ):
        assert_same_bits(got, expected)
