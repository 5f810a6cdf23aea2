"""The sm100 kernels' arguments, built on the CPU by the GPU's code and read through CUTLASS's layouts."""

import itertools
import math

import pytest
import torch

import fp8blk
from support.host_module import host, import_sm100
from support.operands import SCALE_DTYPES, STRIDINGS, random_pair, restrided
from support.oracle import assert_product, assert_same_bits

sm100 = import_sm100()

ELEMENTS = {
    torch.float32: sm100.Element.float32,
    torch.bfloat16: sm100.Element.bfloat16,
    torch.float16: sm100.Element.float16,
    torch.float8_e4m3fn: sm100.Element.code,
    torch.float8_e8m0fnu: sm100.Element.exponent,
    torch.uint8: sm100.Element.exponent,
    torch.int32: sm100.Element.packed,
}
GUARD = 128  # bytes on both sides of each allocation

# What leads to each variant: a block size, the rows that a weight is expected to meet, and the scales' dtype.
VARIANTS = {
    "few tokens": ((128, 128), 8, torch.float32),
    "one SM": ((128, 128), 100, torch.float32),
    "two SMs": ((128, 128), 512, torch.float32),
    "row scales": ((1, 128), 100, torch.float32),
    "fine groups": ((1, 32), 100, torch.float32),
    "MXFP8": ((1, 32), 100, torch.uint8),
}
every_variant = pytest.mark.parametrize("variant", VARIANTS)


def view(tensor, rows_per_scale=1):
    """As csrc/ops/ makes it: a dimension of one has a stride of 0, and packed scales skip to each block."""
    if tensor is None:
        return sm100.View()
    strides = [s * (n > 1) for s, n in zip(tensor.stride(), tensor.shape, strict=True)]
    batch, row, column = (stride * tensor.element_size() for stride in (0, 0, *strides)[-3:])
    row *= rows_per_scale if tensor.dtype == torch.int32 else 1
    return sm100.View(tensor.data_ptr(), (batch, row, column), ELEMENTS[tensor.dtype])


class Product:
    """Rehearses one product. Its temporaries start as NaN in every scale type, and lie between guards."""

    def __init__(self, a, w, block_size, expected_m, routing="dense", rows=None, bias=None, **choices):
        m, (n, k) = a.codes.shape[-2], w.codes.shape[-2:]
        bn, bk = (size if block == -1 else block for size, block in zip((n, k), block_size, strict=True))
        runs, powers_of_two = choices.pop("listed_runs", 0), choices.pop("powers_of_two", False)
        batches = math.prod(w.codes.shape[:-2])
        shape = sm100.Shape(m, n, k, batches, (bn, bk), getattr(host.Routing, routing), runs)
        a_codes, w_codes = restrided(a.codes, "padded"), restrided(w.codes, "padded")
        rows = None if rows is None else restrided(torch.tensor(rows, dtype=torch.int32), "every other")
        self.out = torch.full((*a.codes.shape[:-1], n), math.nan)
        operands = view(a_codes), view(a.scales), view(w_codes), view(w.scales, bn)
        params = sm100.Params(shape, *operands, view(bias), view(self.out), view(rows), powers_of_two)
        self.plan = sm100.choose(shape, expected_m, params.exponents, **choices)

        self.blocks = []
        self.rehearsal = sm100.rehearse(params, self.plan, expected_m, self.allocate)
        for block in self.blocks:
            assert (block[:GUARD] == 0xFF).all() and (block[-GUARD:] == 0xFF).all()
        *self.scale_copies, self.table = (block[GUARD:-GUARD] for block in self.blocks)

    def allocate(self, size):
        self.blocks.append(torch.full((size + 2 * GUARD,), 0xFF, dtype=torch.uint8))
        return self.blocks[-1].data_ptr() + GUARD


def through(variant, a_shape, w_shape, **options):
    block_size, expected_m, dtype = VARIANTS[variant]
    a, w = random_pair(a_shape, w_shape, "cpu", block_size, (dtype, dtype))
    product = Product(a, w, block_size, expected_m, **options)
    assert product.plan.variant == variant
    return product, a.values, w.values


@every_variant
@pytest.mark.parametrize(("m", "n", "k"), [(1, 130, 129), (5, 131, 203), (130, 257, 576), (33, 200, 1040)])
def test_dense(variant, m, n, k):
    bias = torch.randn(n).bfloat16()
    product, a, w = through(variant, (m, k), (n, k), bias=bias)
    assert_product(product.out, a, w, bias)


@every_variant
def test_batched(variant):
    bias = torch.randn(3, 1, 136)
    product, a, w = through(variant, (3, 130, 200), (3, 136, 200), bias=bias)
    for batch in range(3):
        assert_product(product.out[batch], a[batch], w[batch], bias[batch])


def assert_runs(out, a, w, runs):
    """The runs' rows are right, and no other is written."""
    untouched = torch.ones(len(out), dtype=torch.bool)
    for begin, end, weight in runs:
        if begin < end:
            assert_product(out[begin:end], a[begin:end], w[weight], note=f"rows {begin} to {end}")
        untouched[begin:end] = False
    assert out[untouched].isnan().all()


@every_variant
@pytest.mark.parametrize("counts", [[3, 0, 8, 1], [127, 1, 129, 0, 128, 2], [0, 0], [1] * 600], ids=len)
def test_grouped(variant, counts):
    ends = list(itertools.accumulate(counts))
    shapes = (ends[-1] + 3, 160), (len(counts), 130 if len(counts) < 10 else 2, 160)
    product, a, w = through(variant, *shapes, routing="grouped", rows=ends)
    assert_runs(product.out, a, w, zip([0, *ends], ends, range(len(ends)), strict=False))


@every_variant
def test_masked_counts_are_clamped(variant):
    counts = [3, 0, 130, 131, -(2**31), 2**31 - 1]
    product, a, w = through(variant, (6, 130, 160), (6, 130, 160), routing="masked", rows=counts)
    for expert, live in enumerate([3, 0, 130, 130, 0, 130]):
        assert_runs(product.out[expert], a[expert], w, [(0, live, expert)])


@every_variant
@pytest.mark.parametrize("offsets", [[4, 2, 8], [-5, -(2**31), 3], [2**31 - 1, 0, 2**31 - 1]], ids=str)
def test_bad_offsets_stay_in_bounds(variant, offsets):
    product, _, _ = through(variant, (300, 160), (3, 8, 160), routing="grouped", rows=offsets)
    written = min(max(offsets), 300)
    assert product.out[:written].isfinite().all() and product.out[written:].isnan().all()


@pytest.mark.parametrize("count", [0, 3, 4, 1000])
@pytest.mark.parametrize("dtype", [torch.float32, torch.int32], ids=str)
@pytest.mark.parametrize("block_size", [(128, 128), (1, 32)], ids=str)
def test_listed_runs(block_size, dtype, count):
    runs = [(140, 150, 1), (0, 130, 0), (131, 132, 1), (150, 160, 0)]
    a, w = random_pair((160, 160), (2, 130, 160), "cpu", block_size, (dtype, dtype))
    product = Product(a, w, block_size, 40, "grouped", [count, *itertools.chain(*runs)], listed_runs=4)
    assert_runs(product.out, a.values, w.values, runs[:count])


@pytest.mark.parametrize(
    ("rows", "listed_runs"), [([0, 2, 2, 5], 0), ([2, 0, 2, 1, 2, 5, 3], 2)], ids=["offsets", "listed"]
)
def test_scales_of_idle_experts_are_not_copied(rows, listed_runs):
    a, w = random_pair((5, 256), (4, 130, 256), "cpu", (1, 32), (torch.float32, torch.uint8))
    product = Product(a, w, (1, 32), 2, "grouped", rows, listed_runs=listed_runs)
    assert_runs(product.out, a.values, w.values, [(0, 2, 1), (2, 5, 3)])
    (copies,) = (copy.view(torch.float32).view(4, -1) for copy in product.scale_copies)
    assert copies[::2].isnan().all() and copies[1::2].isfinite().all()


@pytest.mark.parametrize("expected_m", [8, 100])
@pytest.mark.parametrize(
    "block_size",
    [
        *itertools.product((1, 128, 256, -1), (32, 128, 256, -1)),
        *[(32, 32), (64, 128), (128, 64), (48, 96), (3, 160), (300, 608)],
    ],
    ids=str,
)
def test_block_sizes_and_scale_dtypes(block_size, expected_m):
    for dtypes in zip(SCALE_DTYPES, SCALE_DTYPES[1:] + SCALE_DTYPES[:1], strict=True):
        a, w = random_pair((3, 600), (290, 600), "cpu", block_size, dtypes)
        assert_product(Product(a, w, block_size, expected_m).out, a.values, w.values, note=str(dtypes))


@pytest.mark.parametrize("striding", STRIDINGS)
@pytest.mark.parametrize("block_size", [(128, 128), (1, 128), (1, 32), (1, -1), (-1, -1)], ids=str)
def test_fp32_scales_are_read_where_they_lie(block_size, striding):
    pair = random_pair((2, 5, 256), (2, 130, 256), "cpu", block_size)
    a, w = (operand._replace(scales=restrided(operand.scales, striding)) for operand in pair)
    product = Product(a, w, block_size, 5)
    assert not product.scale_copies
    assert_product(product.out[1], a.values[1], w.values[1])


def test_scales_along_a_whole_dimension_are_not_spread():
    a, w = random_pair((5, 1024), (300, 1024), "cpu", (1, -1), (torch.float16,) * 2)
    assert [len(copy) for copy in Product(a, w, (1, -1), 5).scale_copies] == [4 * 5, 4 * 300]


def test_linear_hands_the_tensor_cores_its_fp32_powers_of_two():
    a, w = random_pair((5, 200), (130, 200), "cpu", (1, 32), (torch.uint8, torch.int32))
    a.scales[0, 0], a.scales[1, 0] = 0, 255
    as_bytes = Product(a, w, (1, 32), 5)
    a = a._replace(scales=a.scales.view(torch.float8_e8m0fnu).float())
    as_floats = Product(a, w, (1, 32), 5, powers_of_two=True)
    assert as_floats.plan.variant == "MXFP8" and as_floats.out[1].isnan().all()
    assert_same_bits(as_floats.scale_copies[0], as_bytes.scale_copies[0])


def test_the_tensor_cores_get_what_swizzle_scales_gives():
    a, w = random_pair((256, 320), (384, 320), "cpu", (1, 32), (torch.uint8,) * 2)
    for copy, operand in zip(Product(a, w, (1, 32), 256).scale_copies, (a, w), strict=True):
        swizzled = fp8blk.swizzle_scales(operand.scales)
        assert_same_bits(copy[: len(swizzled)], swizzled)


@every_variant
def test_layouts_of_contiguous_scales_are_those_that_cutlass_makes(variant):
    block_size, expected_m, dtype = VARIANTS[variant]
    a, w = random_pair((131, 384), (300, 384), "cpu", block_size, (dtype, dtype))
    assert Product(
        a._replace(scales=a.scales.contiguous()), w, block_size, expected_m
    ).rehearsal.layouts_are_stock
    assert Product(a, w, block_size, expected_m).rehearsal.layouts_are_stock == (variant == "MXFP8")


@every_variant
def test_cutlass_can_implement(variant):
    """It takes rows to be packed, and so refuses a ragged K that TMA can load from padded rows."""
    for k, verdict in [(208, True), (200, False)]:
        product, _, _ = through(variant, (9, k), (3, 131, k), routing="grouped", rows=[2, 2, 9])
        assert product.rehearsal.can_implement == verdict


@every_variant
@pytest.mark.parametrize("expected_m_past_n", [False, True])
@pytest.mark.parametrize("num_sms", [0, 2, 7, 1000])
def test_the_grid_has_a_cta_for_each_sm(variant, num_sms, expected_m_past_n):
    """Each CTA indexes a workspace that is sized by the plan's SMs."""
    product, _, _ = through(variant, (1, 160), (2 if expected_m_past_n else 600, 160), num_sms=num_sms)
    sms, together = min(num_sms or 148, 148), 2 if variant == "two SMs" else 1
    assert math.prod(product.rehearsal.grid) == product.plan.sms == sms - sms % together
    assert product.rehearsal.grid[0] % together == 0


def variant_for(m, block_size=(128, 128), **choices):
    return sm100.choose(sm100.Shape(m, 4096, 4096, block_size=block_size), m, **choices).variant


def test_choice_by_rows():
    rows = {
        "few tokens": (1, 32),
        "one SM": (33, 128, 257, 384),
        "two SMs": (129, 256, 512, 1025, 10**9),
    }
    assert {name: {variant_for(m) for m in ms} for name, ms in rows.items()} == {
        name: {name} for name in rows
    }
    assert variant_for(512, num_sms=1) == "one SM"


@pytest.mark.parametrize("exponents", [False, True])
@pytest.mark.parametrize("block_size", [(128, 128), (1, 128), (1, 32), (4096, 4096)], ids=str)
def test_batch_invariant_choice_ignores_the_rows(block_size, exponents):
    choices = {variant_for(m, block_size, exponents=exponents, batch_invariant=True) for m in (1, 100, 10**9)}
    assert len(choices) == 1
