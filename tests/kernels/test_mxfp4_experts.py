"""The sm90 kernels for MXFP4 weights, in `moe`."""

import math

import pytest
import torch

import fp8blk
from support import oracle
from support.guard_bands import guarded
from support.mxfp4_weights import BLOCK, mxfp4_values, random_mxfp4

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("native_sm90")]

# For the kernel for many rows: narrow experts gather their tokens, and wide ones get copies.
many_rows = pytest.mark.parametrize(("inner", "rows"), [(256, 112), (832, 450)])


class Layer:
    def __init__(self, tokens, experts, top_k, hidden, inner, dtype=torch.bfloat16, gated=True):
        self.w13 = random_mxfp4(experts, (1 + gated) * inner, hidden, device="cuda", exponents=(124, 128))
        self.w2 = random_mxfp4(experts, hidden, inner, device="cuda")
        self.x = (torch.randn(tokens, hidden, device="cuda") / math.sqrt(hidden)).to(dtype)
        self.ids = torch.rand(tokens, experts, device="cuda").argsort(1)[:, :top_k].contiguous()
        self.weights = torch.rand(tokens, top_k, device="cuda") + 0.25

    def arguments(self, rows=slice(None)):
        names = ("x", "w13", "w13_scales", "w2", "w2_scales", "topk_ids", "topk_weights")
        tensors = (self.x[rows], *self.w13[:2], *self.w2[:2], self.ids[rows], self.weights[rows])
        return dict(zip(names, tensors, strict=True))

    def run(self, rows=slice(None), **keywords):
        return fp8blk.moe(**self.arguments(rows), block_size=BLOCK, **keywords)

    def check(self):
        out = guarded(lambda **given: fp8blk.moe(**given, block_size=BLOCK), self.arguments())
        assert_close(out, self.expected())

    def expected(self):
        return oracle.moe(self.x, self.w13.values, self.w2.values, self.ids, self.weights, 128).sum(1)


def assert_close(out, expected):
    """The tensor cores' small errors in the first product move some of the second's codes by a step."""
    errors = (out.double() - expected).norm(dim=-1)
    assert (errors <= 0.05 * expected.norm(dim=-1)).all()
    assert errors.norm() <= 0.02 * expected.norm()


@pytest.mark.parametrize("tokens", [1, 3, 16, 30, 100, 190, 900])
@pytest.mark.parametrize(("hidden", "inner"), [(2048, 256), (2880, 1440), (202, 70)])
def test_shapes(tokens, hidden, inner):
    Layer(tokens, 6, 3, hidden, inner, torch.float16 if tokens == 30 else torch.bfloat16).check()


@pytest.mark.parametrize(("tokens", "experts"), [(2, 300), (200, 300), (9000, 40)])
def test_many_experts_and_slots(tokens, experts):
    Layer(tokens, experts, 8, 512, 128).check()


@many_rows
def test_many_choices_and_strided_tokens(inner, rows):
    layer = Layer(rows, 12, 11, 384, inner)
    layer.x = layer.x.T.contiguous().T
    layer.check()


def test_wide_experts_get_their_tokens_sorted():
    layer = Layer(1200, 4, 2, 320, 1024)
    layer.ids[::7, 1] = -1
    layer.check()


@pytest.mark.parametrize("tokens", [2, 200, 1000])
def test_large_tokens_and_tiny_weights(tokens):
    """The first product gives about 1e18 from tokens of 1e36, and the second gets activations of 1e36."""
    layer = Layer(tokens, 4, 2, 1024, 384)
    layer.x *= 1e37
    layer.w13 = random_mxfp4(4, 768, 1024, device="cuda", exponents=(60, 63))
    layer.w2 = random_mxfp4(4, 1024, 384, device="cuda", exponents=(5, 8))
    layer.check()


def test_float32_tokens():
    Layer(20, 6, 3, 256, 128, torch.float32).check()


@pytest.mark.parametrize("tokens", [2, 40, 500, 4000])
def test_ids_that_repeat_or_name_no_expert(tokens):
    layer = Layer(tokens, 64, 6, 1024, 256)
    layer.ids = torch.randint(-2, 2, layer.ids.shape, device="cuda").int()
    layer.ids[0, 0] = 1 << 20
    layer.check()
    layer.ids.fill_(-1)
    assert not layer.run().any()


@pytest.mark.parametrize("tokens", [2, 200, 1000])
def test_exponents_far_apart(tokens):
    layer = Layer(tokens, 4, 2, 1024, 384)
    layer.w13 = random_mxfp4(4, 768, 1024, device="cuda", exponents=(100, 129))
    layer.w2 = random_mxfp4(4, 1024, 384, device="cuda", exponents=(100, 129))
    layer.check()


def rewritten(weight):
    return weight._replace(values=mxfp4_values(weight.codes, weight.scales))


@many_rows
@pytest.mark.parametrize("gap", [26, 27, 125])
def test_small_exponents_count_beside_a_huge_one(inner, rows, gap):
    """The first group of some weights is far larger than the others, and meets zeros."""
    layer = Layer(2 * rows, 4, 2, 1056, inner)
    layer.x[:, :32] = 0
    layer.w13.codes[:, :32] = 0
    for weight, exponent in ((layer.w13, 125), (layer.w2, 121)):
        weight.scales.fill_(exponent)
        weight.scales[1:, 70::150, 0] += gap
        weight.scales[0, :, 0] += gap
    layer.w13, layer.w2 = rewritten(layer.w13), rewritten(layer.w2)
    layer.check()


@many_rows
@pytest.mark.parametrize("exponent", [0, 254])
def test_groups_of_zeros_may_have_any_exponent(inner, rows, exponent):
    layer = Layer(2 * rows, 4, 2, 1056, inner)
    layer.x *= 1e5
    for weight in (layer.w13, layer.w2):
        weight.codes[:, ::3, -32:], weight.scales[:, ::3, -2:] = 0x88, exponent
    layer.w13, layer.w2 = rewritten(layer.w13), rewritten(layer.w2)
    layer.check()


@many_rows
def test_a_nan_exponent_reaches_only_its_own_results(inner, rows):
    layer = Layer(2 * rows, 4, 2, 512, inner)
    expected = layer.expected()
    layer.w2.scales[2, 200, 1] = 255
    out = layer.run()
    reached = (layer.ids == 2).any(1, keepdim=True) & (torch.arange(512, device="cuda") == 200)
    assert torch.equal(out.isnan(), reached)
    assert_close(out.masked_fill(reached, 0), expected.masked_fill(reached, 0))


@many_rows
@pytest.mark.parametrize("hidden", [96, 1152])
def test_experts_with_every_number_of_rows(inner, rows, hidden):
    """Each multiple of 16 rows has a loop of its own, and a row's bits are the same in all."""
    counts = torch.tensor([0, 1, *range(15, min(rows + 30, 290), 15), 128, 129, 272, 273])
    counts = torch.cat([counts, (len(counts) + 1) * rows - counts.sum(0, keepdim=True)])
    layer = Layer(int(counts.sum()), len(counts), 1, hidden, inner)
    layer.ids = torch.repeat_interleave(counts)[torch.randperm(len(layer.x)), None].cuda()
    layer.check()
    whole = layer.run()
    oracle.assert_same_bits(layer.run(slice(300, None)), whole[300:])
    with fp8blk.config(num_sms=2):
        oracle.assert_same_bits(layer.run(), whole)


@pytest.mark.parametrize("tokens", [2, 200, 1000])
@pytest.mark.parametrize(
    "keywords",
    [
        {"swiglu_limit": 2.0, "swiglu_alpha": 1.702, "swiglu_beta": 1.0},
        {"apply_router_weight_on_input": True, "scale_format": "ue8m0"},
        {"activation": "gelu", "combine": False, "routed_scaling_factor": 2.5},
        {"activation": "relu2"},
    ],
)
@pytest.mark.parametrize("biases", [["w13"], ["w13", "w2"]])
def test_activations_and_biases(tokens, keywords, biases):
    layer = Layer(tokens, 5, 2, 1024, 352, gated=keywords.get("activation") != "relu2")
    for name in biases:
        bias = torch.randn(getattr(layer, name).codes.shape[:2], device="cuda").bfloat16()
        keywords = keywords | {f"{name}_bias": bias}
    out = layer.run(**keywords)
    with fp8blk.config(backend="reference"):
        assert_close(out, layer.run(**keywords).double())


@pytest.mark.parametrize("tokens", [1, 100, 2000])
def test_an_expert_map(tokens):
    layer = Layer(tokens, 4, 4, 512, 256)
    expert_map = torch.tensor([-1, 2, -1, 0, 3, -1, 1, -1], dtype=torch.int32, device="cuda")
    layer.ids = torch.rand(tokens, 8, device="cuda").argsort(1)[:, :4]
    out = layer.run(expert_map=expert_map)
    layer.ids = expert_map[layer.ids]
    assert_close(out, layer.expected())


@pytest.mark.parametrize("tokens", [1, 70])
def test_routed_moe(tokens):
    layer = Layer(tokens, 16, 4, 1024, 256)
    router = torch.randn(16, 1024, device="cuda").bfloat16()
    out = fp8blk.routed_moe(layer.x, router, *layer.w13[:2], *layer.w2[:2], 4, block_size=BLOCK)
    layer.ids, layer.weights = fp8blk.route((layer.x.double() @ router.double().T).bfloat16(), 4)
    assert_close(out, layer.expected())


def test_an_expert_past_two_gigabytes():
    layer, experts = Layer(5, 1, 1, 1024, 256), 8192
    expected, arguments = layer.expected(), layer.arguments()
    for name in ("w13", "w13_scales", "w2", "w2_scales"):
        last = arguments[name]
        spacing = last.numel() + 4096
        stack = last.new_empty_strided((experts, *last.shape[1:]), (spacing, *last.stride()[1:]))
        stack[-1:], arguments[name] = last, stack
    assert arguments["w13"][-1].storage_offset() > 1 << 31
    layer.ids.fill_(experts - 1)
    assert_close(fp8blk.moe(**arguments, block_size=BLOCK), expected)


def test_batch_invariance():
    layer = Layer(700, 8, 2, 2048, 512)
    with fp8blk.config(batch_invariant=True):
        whole = layer.run()
        for tokens in (1, 20, 100):
            oracle.assert_same_bits(layer.run(slice(-tokens, None)), whole[-tokens:])
        with fp8blk.config(num_sms=1):
            oracle.assert_same_bits(layer.run(), whole)


@pytest.mark.parametrize("tokens", [1, 50, 2000])
def test_replays_give_the_same_bits(tokens):
    layer, graph = Layer(tokens, 16, 4, 2048, 256), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outs = [layer.run() for _ in range(20)]
    for _ in range(5):
        layer.x.normal_(std=0.02), layer.ids.random_(16)
        graph.replay()
        expected = layer.run()
        assert all(torch.equal(out, expected) for out in outs)


@pytest.mark.parametrize("tokens", [4, 200, 1000])
def test_nan_stays_in_its_token(tokens):
    layer = Layer(tokens, 4, 2, 1024, 192)
    clean = layer.run()
    layer.x[1, 700] = math.nan
    out = layer.run()
    assert not out[1].isfinite().any()
    assert torch.equal(out[0], clean[0]) and torch.equal(out[2:], clean[2:])
