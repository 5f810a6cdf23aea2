"""The drop-in for DeepGEMM, against the oracle. `test_deep_gemm_parity.py` holds it to DeepGEMM itself."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import fp8blk
from fp8blk.hosts import deep_gemm
from support import oracle
from support.bad_calls import message_on, other_tensors
from support.example_calls import example_call, raw
from support.operands import FLOATS, STRIDINGS, random_operand, random_pair, restrided, unit, unit_weight
from support.options import ONE_SM, OptionsSeen
from support.oracle import assert_product, assert_same_bits

E, N, K = 3, 200, 384
OLD = 7.0  # what a destination holds before a call


def destination(*shape, device, dtype=torch.bfloat16):
    return torch.full(shape, OLD, dtype=dtype, device=device)


def integers(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


def transposed(operand):
    return [part.mT.contiguous() for part in operand[:2]]


@pytest.fixture(autouse=True)
def default_settings():
    yield
    deep_gemm.set_num_sms(0)
    deep_gemm.set_mk_alignment_for_contiguous_layout(128)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("m", "n"), [(5, N), (300, N), (5, 131), (1, 131), (0, N)])
def test_dense_has_the_bits_of_gemm(device, dtype, m, n):
    a, w = random_pair((m, K), (n, K), device)
    d = destination(m, n, device=device, dtype=dtype)
    assert deep_gemm.fp8_gemm_nt(a[:2], w[:2], d) is None
    assert_same_bits(d, fp8blk.gemm(*a[:2], *w[:2], out_dtype=dtype))


@pytest.mark.parametrize("striding", STRIDINGS)
@pytest.mark.parametrize(("m", "n"), [(5, N), (300, N), (300, 131)])
def test_any_destination_and_nothing_around_it(device, striding, m, n):
    a, w = random_pair((m, K), (n, K), device)
    d = restrided(destination(m, n, device=device), striding)
    deep_gemm.fp8_gemm_nt(a[:2], w[:2], d)
    assert_product(d, a.values, w.values)
    assert (~d.new_empty(0).set_(d.untyped_storage()).isnan()).sum() == d.numel()


@pytest.mark.gpu
def test_nothing_is_allocated_for_the_result():
    a, w = random_pair((3000, K), (N, K), "cuda")
    d = destination(3000, 2 * N, device="cuda")[:, N:]
    torch.cuda.reset_peak_memory_stats()
    deep_gemm.fp8_gemm_nt(a[:2], w[:2], d)
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < d.numel()


@pytest.mark.parametrize("form", ["nn", "tn", "tt"])
def test_transposed_operands(device, form):
    a, w = random_pair((5, K), (N, K), device)
    d = destination(5, N, device=device)
    operands = transposed(a) if form[0] == "t" else a[:2], transposed(w) if form[1] == "n" else w[:2]
    getattr(deep_gemm, f"fp8_gemm_{form}")(*operands, d)
    assert_product(d, a.values, w.values)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("in_place", [True, False])
def test_accumulation_rounds_once(device, dtype, in_place):
    a, w = random_pair((5, K), (N, K), device)
    c = torch.randn(5, N, device=device).to(dtype)
    before, d = c.clone(), c if in_place else destination(5, N, device=device, dtype=dtype)
    deep_gemm.fp8_gemm_nt(a[:2], w[:2], d, c=c)
    assert_same_bits(d, (fp8blk.gemm(*a[:2], *w[:2], out_dtype=torch.float32) + before).to(dtype))
    assert in_place or torch.equal(c, before)


@pytest.mark.parametrize("k", [K, 300])
def test_a_weight_gradient_is_added_to_d(device, k):
    a, w = random_pair((72, k), (N, k), device, (1, 128))
    d = destination(72, N, device=device, dtype=torch.float32)
    deep_gemm.fp8_gemm_nt(a[:2], w[:2], d, c=d, recipe=(1, 1, 128))
    assert oracle.relative_error(d, a.values @ w.values.T + OLD) < 5e-4


@pytest.mark.parametrize("accumulates", [False, True])
def test_alpha_scales_the_product_alone(device, accumulates):
    a, w = random_pair((5, K), (N, K), device, (1, 128))
    d = destination(5, N, device=device, dtype=torch.float32)
    deep_gemm.fp8_gemm_nt(a[:2], w[:2], d, d if accumulates else None, (1, 1, 128), alpha=-0.3)
    product = fp8blk.gemm(*a[:2], *w[:2], block_size=(1, 128), out_dtype=torch.float32)
    assert_same_bits(d, -0.3 * product + OLD * accumulates)


def test_no_k_gives_c_or_zero(device):
    a, w, d = unit(4, 0, device=device), unit_weight(8, 0, device=device), destination(4, 8, device=device)
    deep_gemm.fp8_gemm_nt(a, w, d, c=d)
    assert (d == OLD).all()
    deep_gemm.fp8_gemm_nt(a, w, d)
    assert not d.any()


@pytest.mark.parametrize(
    ("a_block", "b_block", "dtype", "keywords"),
    [
        ((1, 128), (1, 128), torch.float32, {"recipe": (1, 1, 128)}),
        ((1, 128), (1, 128), torch.int32, {}),
        ((1, 128), (128, 128), torch.int32, {}),
        ((1, 32), (32, 32), torch.float32, {"recipe": [1, 32, 32]}),
        ((128, 128), (128, 128), torch.float32, {"recipe": (128, 128, 128)}),
        ((128, 128), (128, 128), torch.int32, {"recipe": (128, 128, 128)}),
        ((1, 32), (1, 32), torch.int32, {"recipe_a": (1, 32), "recipe_b": (1, 32)}),
        ((1, 128), (1, 32), torch.int32, {"recipe_a": (1, 128), "recipe_b": (1, 32)}),
        ((1, 32), (128, 128), torch.int32, {"recipe_a": (1, 32), "recipe_b": (128, 128)}),
    ],
    ids=str,
)
def test_recipes(device, a_block, b_block, dtype, keywords):
    a = random_operand(150, 352, device=device, block_size=a_block, scale_dtype=dtype)
    w = random_operand(N, 352, device=device, block_size=b_block, scale_dtype=dtype)
    d = destination(150, N, device=device)
    deep_gemm.fp8_gemm_nt(a[:2], w[:2], d, **keywords)
    assert_product(d, a.values, w.values)


ROW_IDS = {
    "aligned": [0] * 100 + [-1] * 28 + [1] * 128 + [2] * 3 + [-1] * 125,
    "starts with padding": [-1] * 128 + [2] * 130 + [-1] * 126,
    "one row of padding first": [-1, 0, 0, 1],
    "out of order": [2] * 128 + [0] * 128 + [2] * 128,
    "unaligned": [0] * 5 + [1] * 200 + [2] * 17,
    "shuffled": torch.randint(-1, E, (600,), generator=torch.Generator().manual_seed(0)).tolist(),
    "all padding": [-1] * 128,
    "no rows": [],
}


def assert_rows(d, a, w, ids, padding=0):
    for e in range(len(w.values)):
        assert_product(d[ids == e], a.values[ids == e], w.values[e])
    assert (d[ids < 0] == padding).all()


@pytest.mark.parametrize("layout", ROW_IDS)
def test_contiguous(device, layout):
    ids = integers(ROW_IDS[layout], device)
    a, w = random_pair((len(ids), K), (E, N, K), device)
    a.scales[ids < 0] = torch.nan
    d = destination(len(ids), N, device=device)
    deep_gemm.m_grouped_fp8_gemm_nt_contiguous(a[:2], w[:2], d, ids)
    assert_rows(d, a, w, ids)


@pytest.mark.parametrize("block_size", [(128, 128), (1, 128), (1, 32)], ids=str)
@pytest.mark.parametrize("rows", [3, 100, 700])
def test_contiguous_with_each_kind_of_kernel(device, block_size, rows):
    ids = integers([2] * rows + [-1] * 7 + [0] * (rows + 1) + [2] * rows, device)
    a, w = random_pair((len(ids), K), (E, 256, K), device, block_size, (torch.int32,) * 2)
    d = destination(len(ids), 256, device=device)
    deep_gemm.m_grouped_fp8_gemm_nt_contiguous(a[:2], w[:2], d, ids, recipe=(1, *block_size))
    assert_rows(d, a, w, ids)


@pytest.mark.parametrize("striding", ["contiguous", "padded", "transposed"])
def test_contiguous_with_odd_n_and_any_strides(device, striding):
    ids = restrided(integers(ROW_IDS["aligned"], device), "every other")
    a, w = random_pair((len(ids), K), (E, 131, K), device)
    d = restrided(destination(len(ids), 131, device=device), striding)
    deep_gemm.m_grouped_fp8_gemm_nn_contiguous(a[:2], transposed(w), d, ids)
    assert_rows(d, a, w, ids)


@pytest.mark.gpu
@pytest.mark.parametrize("m", [511, 512, 65535, 65536, 65537, 200_000])
def test_contiguous_with_many_runs_and_wild_ids(m):
    ids = torch.randint(-1, 41, (m,), device="cuda").repeat_interleave(
        torch.randint(1, 99, (m,), device="cuda")
    )
    ids = ids[:m].int()
    a, w = random_pair((m, 128), (40, 64, 128), "cuda")
    d = destination(m, 64, device="cuda")
    deep_gemm.m_grouped_fp8_gemm_nt_contiguous(a[:2], w[:2], d, ids.masked_fill(ids == 40, 2**31 - 1))
    assert_rows(d, a, w, ids.masked_fill(ids == 40, -1))


@pytest.mark.parametrize("zero_padding", [True, False])
@pytest.mark.parametrize(("alignment", "ends", "n"), [(128, [5, 128, 140], N), (16, [5, 16, 28], 131)])
def test_contiguous_from_end_rows(device, alignment, ends, n, zero_padding):
    deep_gemm.set_mk_alignment_for_contiguous_layout(alignment)
    ids = integers([0] * 5 + [-1] * (alignment - 5) + [2] * 12 + [-1] * (alignment - 12), device)
    a, w = random_pair((len(ids) + 9, K), (E, n, K), device)
    d = destination(len(ids) + 9, n, device=device)
    deep_gemm.m_grouped_fp8_gemm_nt_contiguous(
        a[:2], w[:2], d, integers(ends, device), use_psum_layout=True, ensure_zero_padding=zero_padding
    )
    assert_rows(d[:-9], a._replace(values=a.values[:-9]), w, ids, 0 if zero_padding else OLD)
    assert (d[-9:] == OLD).all()


@pytest.mark.parametrize("striding", ["contiguous", "padded", "transposed"])
@pytest.mark.parametrize("expected_m", [1, 200])
def test_masked(device, striding, expected_m):
    counts = [3, 0, 200]
    a, w = random_pair((E, 200, K), (E, N, K), device)
    d = restrided(destination(E, 200, N, device=device), striding)
    deep_gemm.m_grouped_fp8_gemm_nt_masked(a[:2], w[:2], d, integers(counts, device), expected_m)
    for e, live in enumerate(counts):
        assert_product(d[e, :live], a.values[e, :live], w.values[e])
        assert (d[e, deep_gemm.align(live, 16) :] == OLD).all()


@pytest.mark.parametrize("accumulates", [False, True])
@pytest.mark.parametrize(
    ("expr", "orders"),
    [
        ("bhr,hdr->bhd", [(0, 1, 2)] * 3),
        ("bhd, hdr -> bhr", [(0, 1, 2), (0, 2, 1), (0, 1, 2)]),
        ("bhd,bhr->hdr", [(2, 1, 0), (2, 0, 1), (1, 0, 2)]),
    ],
)
def test_einsum(device, expr, orders, accumulates):
    pair = random_pair((5, E, K), (E, N, K), device)
    a, b = ([part.permute(order) for part in operand] for operand, order in zip(pair, orders, strict=False))
    d = destination(5, E, N, device=device, dtype=torch.float32).permute(orders[2]).contiguous()
    deep_gemm.fp8_einsum(expr, a[:2], b[:2], d, d if accumulates else None)
    assert oracle.relative_error(d, torch.einsum(expr, a[2], b[2]) + OLD * accumulates) < 5e-4


KS = [256, 0, 128, 384]


def k_grouped_operand(form, columns, device):
    """In DeepGEMM's layout, and each expert's values `[columns, k]`."""
    codes, scales, values = random_operand(columns, sum(KS), device=device, block_size=(1, 128))
    if form == "tn":
        return (codes.T.contiguous(), scales.T.contiguous()), values.split(KS, 1)
    flat = torch.cat([piece.flatten() for piece in codes.view(torch.uint8).split(KS, 1)])
    return (flat.view(codes.dtype), scales), values.split(KS, 1)


@pytest.mark.parametrize("addend", ["d", "another", "none"])
@pytest.mark.parametrize("form", ["nt", "tn"])
def test_k_grouped(device, form, addend):
    (a, a_values), (b, b_values) = (k_grouped_operand(form, columns, device) for columns in (72, N))
    d = destination(len(KS), 72, N, device=device, dtype=torch.float32)
    c = {"d": d, "another": torch.randn_like(d), "none": None}[addend]
    expected = torch.stack([x @ y.T for x, y in zip(a_values, b_values, strict=True)]) + (
        0 if c is None else c
    )
    getattr(deep_gemm, f"k_grouped_fp8_gemm_{form}_contiguous")(a, b, d, KS, integers(KS, device), c)
    assert oracle.relative_error(d, expected) < 5e-4 and torch.equal(d[1].double(), expected[1])


def test_k_grouped_from_end_rows_ignores_the_padding(device):
    (a, a_values), (b, b_values) = (k_grouped_operand("tn", columns, device) for columns in (72, N))
    a[0].view(torch.uint8)[200:256] = 0x7F  # NaN
    d, ends = destination(len(KS), 72, N, device=device), integers([200, 256, 257, 768], device)
    deep_gemm.k_grouped_fp8_gemm_tn_contiguous(a, b, d, None, ends, use_psum_layout=True)
    for e, live in enumerate([200, 0, 1, 384]):
        assert_product(d[e], a_values[e][:, :live], b_values[e][:, :live])


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"ks": [200, 56, 128, 384]}, "expected 4 multiples of 128"),
        ({"ks": [256, 128, 128, 384]}, "whose sum is at most 768"),
        ({"recipe": (1, 1, 32)}, r"recipe is \(1, 1, 32\)"),
        ({"d": torch.zeros(4, 8, 9)}, r"d has shape \(4, 8, 9\), expected \(4, 8, 8\)"),
        ({"grouped_layout": torch.tensor(KS)}, "grouped_layout is torch.int64"),
    ],
)
@pytest.mark.parametrize("form", ["nt", "tn"])
def test_k_grouped_errors(form, changes, words):
    a, name = k_grouped_operand(form, 8, "cpu")[0], f"k_grouped_fp8_gemm_{form}_contiguous"
    call = {"d": torch.zeros(4, 8, 8), "ks": KS, "grouped_layout": integers(KS, "cpu")} | changes
    with pytest.raises(ValueError, match=f"^deep_gemm.{name}: .*{words}"):
        getattr(deep_gemm, name)(a, a, **call)


def test_k_grouped_scales_are_packed_for_each_expert(device):
    scales = 2.0 ** torch.randint(-9, 9, (6, 8), device=device)
    pack = deep_gemm.get_k_grouped_mn_major_tma_aligned_packed_ue8m0_tensor
    expected = torch.cat([oracle.packed(piece.T).T for piece in scales.split([5, 0, 1])])
    assert torch.equal(pack(scales, integers([640, 0, 128], device), [640, 0, 128], 128), expected)
    assert torch.equal(
        pack(scales, integers([600, 640, 641], device), None, 128, use_psum_layout=True), expected
    )


def test_the_submodules_import():
    from fp8blk.hosts.deep_gemm.testing import calc_diff, count_bytes
    from fp8blk.hosts.deep_gemm.utils import per_token_cast_to_fp8
    from fp8blk.hosts.deep_gemm.utils.layout import get_tma_aligned_size
    from fp8blk.hosts.deep_gemm.utils.math import ceil_div

    assert (ceil_div(5, 2), get_tma_aligned_size(5, 4)) == (3, 8)
    assert count_bytes(per_token_cast_to_fp8(torch.ones(2, 128)), None) == 2 * 128 + 2 * 4
    x, y = torch.eye(2)
    assert (calc_diff(x, x), calc_diff(x, y), calc_diff(0 * x, 0 * y)) == (0, 1, 0)


@pytest.mark.gpu
def test_the_timers_find_our_kernels_and_cublaslts():
    a, w = random_pair((128, K), (256, K), "cuda")
    d, timed = destination(128, 256, device="cuda"), deep_gemm.testing.bench_kineto
    for name in ("gemm_", "one of DeepGEMM's kernels"):
        assert timed(lambda: deep_gemm.fp8_gemm_nt(a[:2], w[:2], d), name, num_tests=2) > 0
    assert deep_gemm.testing.bench(lambda: deep_gemm.fp8_gemm_nt(a[:2], w[:2], d)) > 0
    found, missing = timed(
        lambda: deep_gemm.cublaslt_gemm_nt(a.codes, w.codes, d), ("", "fp8blk"), num_tests=2
    )
    assert found > 0 == missing
    assert oracle.relative_error(d, a.codes.double() @ w.codes.double().T) < 3e-3


def test_fp4_casts(device):
    x = torch.tensor([[6, -0.25, 0.75, -1.8], [1, -3, 0, 12]], device=device)
    codes, scales = deep_gemm.per_token_cast_to_fp4(x, use_ue8m0=True, gran_k=32)
    assert scales.tolist() == [[1], [2]] and codes.view(torch.uint8).tolist() == [[0x07, 0xC1], [0xB1, 0x70]]
    assert deep_gemm.transpose_packed_fp4(codes).view(torch.uint8).tolist() == [
        [0x17],
        [0xB0],
        [0x01],
        [0x7C],
    ]


@pytest.mark.parametrize(("form", "tolerance"), [("fp8", 0.03), ("fp4", 0.14)])
@pytest.mark.parametrize("packed", [False, True])
def test_casting_back(device, form, tolerance, packed):
    x = torch.randn(9, 200, device=device) * torch.logspace(-2, 2, 200, device=device)
    quantized = getattr(deep_gemm.utils, f"per_token_cast_to_{form}")(x, packed, 32, packed)
    values = getattr(deep_gemm.utils, f"cast_back_from_{form}")(*quantized, 32, packed)
    assert oracle.relative_error(values, x.double()) < tolerance


def test_bitwise_equality():
    x = torch.tensor([[float("nan"), 1], [0, 2]])
    deep_gemm.testing.assert_bitwise_equal(x.T, x.T.contiguous())
    with pytest.raises(AssertionError, match=r"zeros: 1 values differ, the first at \[1, 0\]"):
        deep_gemm.testing.assert_bitwise_equal(x, torch.tensor([[float("nan"), 1], [-0.0, 2]]), "zeros")


def test_older_names(device):
    a, w, d = (
        unit(4, 128, device=device),
        unit_weight(1, 128, 128, device=device),
        destination(4, 128, device=device),
    )
    deep_gemm.gemm_fp8_fp8_bf16_nt(lhs=a, rhs=(w[0][0], w[1][0]), out=d)
    assert (d == 128).all()
    deep_gemm.m_grouped_gemm_fp8_fp8_bf16_nt_contiguous(
        (a[0], 3 * a[1]), w, d, m_indices=integers([-1, 0, 0, -1], device)
    )
    assert d[:, 0].tolist() == [0, 384, 384, 0]
    stack = a[0][None], 2 * a[1][None]
    deep_gemm.m_grouped_gemm_fp8_fp8_bf16_nt_masked(stack, w, d[None], integers([4], device), expected_m=4)
    assert (d == 256).all()
    sums = destination(4, 4, device=device, dtype=torch.float32)
    deep_gemm.wgrad_gemm_fp8_fp8_fp32_nt(a, a, sums)
    assert (sums == 128 + OLD).all()


def every_product(a, w, ids, counts):
    m = len(ids)
    dense, contiguous, masked, stacked = (
        torch.zeros(shape, dtype=torch.bfloat16, device=ids.device)
        for shape in [(m, 2 * N), (m, N), (E, m, N), (m, E, N)]
    )
    deep_gemm.fp8_gemm_nt(a, (w[0][0], w[1][0]), dense[:, N:])
    deep_gemm.fp8_gemm_nt(a, (w[0][1], w[1][1]), dense[:, N:], c=dense[:, N:], recipe=(1, 128, 128))
    deep_gemm.m_grouped_fp8_gemm_nt_contiguous(a, w, contiguous, ids)
    copies = [part.expand(E, -1, -1) for part in a]
    deep_gemm.m_grouped_fp8_gemm_nt_masked(copies, w, masked, counts, m)
    deep_gemm.fp8_einsum("bhr,hdr->bhd", [part.transpose(0, 1) for part in copies], w, stacked)
    return dense, contiguous, masked, stacked


def operands_of_every_product(m, device):
    a, w = random_pair((m, K), (E, N, K), device)
    ids = torch.randint(-1, E, (m,), dtype=torch.int32, device=device)
    return (a.codes, a.scales.contiguous()), w[:2], ids, integers([m, 0, m], device)


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_one_compiled_graph_for_every_m(device, compiler):
    deep_gemm.set_num_sms(20)
    compiled = torch.compile(every_product, fullgraph=True, dynamic=True, backend=compiler)
    for stance, m in [("default", 8), ("fail_on_recompile", 33)]:
        operands = operands_of_every_product(m, device)
        with torch.compiler.set_stance(stance):
            results = compiled(*operands)
        for got, expected in zip(results, every_product(*operands), strict=True):
            assert_same_bits(got, expected)


@pytest.mark.gpu
def test_a_cuda_graph_reads_the_layout_when_replayed():
    operands, graph = operands_of_every_product(40, "cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = every_product(*operands)
    operands[2].random_(-1, E)
    graph.replay()
    for got, expected in zip(results, every_product(*operands), strict=True):
        assert_same_bits(got, expected)


def test_num_sms_holds_in_every_thread():
    a, w, d = unit(4, 128, device="cpu"), unit_weight(8, 128, device="cpu"), destination(4, 8, device="cpu")

    def options():
        with OptionsSeen() as seen:
            deep_gemm.fp8_gemm_nt(a, w, d)
        return seen.words

    every_sm = deep_gemm.get_num_sms()
    deep_gemm.set_num_sms(20)
    assert deep_gemm.get_num_sms() == 20
    with ThreadPoolExecutor(1) as pool:
        assert options() == pool.submit(options).result() == [20 * ONE_SM]
    with fp8blk.config("native", num_sms=7):
        assert options() == [1 + 7 * ONE_SM]
    deep_gemm.set_num_sms(0)
    assert deep_gemm.get_num_sms() == every_sm > 20 and options() == [-1]
    with pytest.raises(ValueError, match="num_sms is -1"):
        deep_gemm.set_num_sms(-1)


@pytest.mark.parametrize("use_ue8m0", [False, True])
@pytest.mark.parametrize(
    ("cast", "block"), [("per_token", (1, 128)), ("per_channel", (128, 1)), ("per_block", (128, 128))]
)
def test_casts(device, cast, block, use_ue8m0):
    x = torch.randn(N, 300, device=device).bfloat16()
    x[:128, :128] = 0
    codes, scales = getattr(deep_gemm, f"{cast}_cast_to_fp8")(x, use_ue8m0)
    expected_codes, expected_scales = oracle.quantize(x, block, use_ue8m0, eps=1e-4)
    torch.testing.assert_close(scales, expected_scales, rtol=2e-7, atol=0)
    assert codes.is_contiguous() and (codes.float() != expected_codes.float()).float().mean() < 0.01
    assert oracle.relative_error(oracle.values(codes, scales, block), x.double()) < 0.03


def test_scale_layouts(device):
    scales = 2.0 ** torch.randint(-9, 9, (E, 5, 6), device=device)
    laid_out = deep_gemm.get_mn_major_tma_aligned_tensor(scales)
    assert laid_out.stride() == (48, 1, 8) and torch.equal(laid_out, scales)
    assert deep_gemm.utils.layout.get_col_major_tma_aligned_tensor(laid_out) is laid_out
    packed = deep_gemm.utils.get_mn_major_tma_aligned_packed_ue8m0_tensor(scales)
    assert packed.stride() == (16, 1, 8) and torch.equal(packed, oracle.packed(scales))
    assert torch.equal(deep_gemm.unpack_ue8m0_from_int(packed)[..., :6], scales)
    transform = deep_gemm.transform_sf_into_required_layout
    assert transform(scales, 5, 700, (1, 128, 128), E, is_sfa=True).stride() == laid_out.stride()
    assert transform(scales, 576, 700, (1, 128, 128), E, is_sfa=False) is scales
    with pytest.raises(ValueError, match=r"sf has shape \(3, 5, 6\), expected \(3, 1, 6\)"):
        transform(scales, 5, 700, (128, 128), E)
    with pytest.raises(RuntimeError, match="requantize_weight_ue8m0"):
        deep_gemm.get_mn_major_tma_aligned_packed_ue8m0_tensor(torch.tensor([[1.5]]))


@pytest.mark.parametrize("name", ["bf16_gemm_nt", "k_grouped_bf16_gemm_tn_contiguous", "fp8_mqa_logits"])
def test_what_is_not_offered_raises_by_name(name):
    assert not hasattr(deep_gemm, name)
    with pytest.raises(NotImplementedError, match=f"does not offer {name}"):
        getattr(deep_gemm, name)()


def test_errors_name_the_function(device):
    a, w = (operand[:2] for operand in random_pair((5, K), (N, K), device))
    d = destination(5, N, device=device)
    for arguments, keywords, words in [
        ((a, w, d[:4]), {}, r"out has shape \(4, 200\), expected \(5, 200\).* d is out"),
        ((a, (w[0].view(torch.int8), w[1]), d), {}, "w has dtype torch.int8"),
        ((a[0], w, d), {}, "a is not a pair"),
        ((a, w, d, d[:1]), {}, r"c is torch.bfloat16 \(1, 200\)"),
        ((a, w, d), {"recipe": (1, 128)}, r"recipe is \(1, 128\)"),
        ((a, w, d), {"recipe": (128, 128, 128)}, r"scales have shape \(5, 3\), expected \(1, 3\)"),
        ((a, w, d), {"recipe_a": (1, 128)}, ".*recipe_b is None"),
    ]:
        with pytest.raises((RuntimeError, TypeError, ValueError), match=f"^deep_gemm.fp8_gemm_nt: {words}"):
            deep_gemm.fp8_gemm_nt(*arguments, **keywords)
    with pytest.raises(NotImplementedError, match="expr is 'mk,nk->mn'"):
        deep_gemm.fp8_einsum("mk,nk->mn", a, w, d)
    assert (d == OLD).all()


def test_ids_past_the_last_expert_are_an_error_on_the_cpu():
    a, w = random_pair((2, K), (E, N, K), "cpu")
    with pytest.raises(RuntimeError, match=r"layout\[1\] is 3, expected -1 to 2"):
        deep_gemm.m_grouped_fp8_gemm_nt_contiguous(
            a[:2], w[:2], destination(2, N, device="cpu"), integers([0, E], "cpu")
        )


@pytest.mark.parametrize("where", [pytest.param("cuda", marks=pytest.mark.gpu), "fake"])
@pytest.mark.parametrize(
    ("op", "like", "extra"),
    [
        ("_gemm_into", "gemm", {}),
        ("_bmm_into", "bmm", {}),
        ("_masked_gemm_into", "masked_gemm", {"expected_m": 5}),
        ("_padded_gemm_into", "grouped_gemm", {"layout": integers([0] * 5, "cpu"), "alignment": None}),
        ("_padded_gemm_into", "grouped_gemm", {"layout": integers([0] * 3, "cpu"), "alignment": 4}),
    ],
)
def test_same_calls_are_refused_everywhere(op, like, extra, where):
    given = example_call(like, "cpu") | {"zero_padding": True, "expected_m": None} | extra
    given["out"] = destination(*given["a"].shape[:-1], given["w"].shape[-2], device="cpu")
    call = {
        argument.name: given[argument.name]
        for argument in raw(op)._schema.arguments
        if not argument.kwarg_only
    }
    assert message_on(where, op, call) == ""
    for name, good in call.items():
        for value in other_tensors(good) if torch.is_tensor(good) else [-1] * (name != "zero_padding"):
            changed = call | {name: value}
            assert message_on(where, op, changed) == message_on("cpu", op, changed), name
