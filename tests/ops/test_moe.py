import math

import pytest
import torch

import fp8blk
from support.moe_layer import Layer
from support.operands import FLOATS, SCALE_DTYPES, STRIDINGS, restrided, unit_weight
from support.oracle import assert_same_bits, bits


def by_hand(device, ids, weights, **keywords):
    """Gate 128 and up 0.25 make 32, so expert e gives 4096 (e + 1)."""
    w13, w13_scales = unit_weight(2, 256, 128, device=device)
    w2, w2_scales = unit_weight(2, 128, 128, device=device)
    w13_scales[:, 1] = 2**-9
    w2_scales[1] = 2
    x = torch.ones(len(ids), 128, dtype=torch.bfloat16, device=device)
    routing = torch.tensor(ids, device=device), torch.tensor(weights, device=device)
    out = fp8blk.moe(x, w13, w13_scales, w2, w2_scales, *routing, **keywords)
    assert (out == out[..., :1]).all()
    return out[..., 0].tolist()


def test_by_hand(device):
    routing = [[0, 1], [1, 1]], [[0.5, 0.25], [1.0, 2.0]]
    assert by_hand(device, *routing) == [4096, 24576]
    assert by_hand(device, *routing, activation="gelu", routed_scaling_factor=2.5) == [10240, 61440]
    assert by_hand(device, *routing, combine=False) == [[2048, 2048], [8192, 16384]]
    # On the input a weight scales both gate and up.
    assert by_hand(device, *routing, combine=False, apply_router_weight_on_input=True) == [
        [1024, 512],
        [8192, 32768],
    ]


@pytest.mark.parametrize("dead", [-1, 2, 2**31 - 1, -(2**31), 2**32, 2**32 + 1])
def test_ids_out_of_range_add_nothing(device, dead):
    routing = [[dead, 1], [dead, dead], [0, dead]], [[math.nan, 1.0], [1.0, math.inf], [1.0, 5.0]]
    assert by_hand(device, *routing) == [8192, 0, 4096]
    assert by_hand(device, *routing, combine=False) == [[0, 8192], [0, 0], [4096, 0]]


@pytest.mark.parametrize("combine", [True, False])
@pytest.mark.parametrize("on_input", [False, True])
@pytest.mark.parametrize("activation", ["silu", "gelu"])
def test_keywords(device, activation, on_input, combine):
    for tokens in (9, 300):
        Layer(device, tokens).check(activation, 2.5, on_input, combine)


@pytest.mark.parametrize(
    "sizes",
    [
        (1, 8, 2, 256, 128),
        (16, 32, 8, 512, 384),
        (130, 4, 1, 576, 192),
        (33, 5, 5, 203, 67),
        (700, 3, 2, 128, 320),
        (20, 1100, 4, 64, 32),
    ],
    ids=str,
)
def test_sizes(device, sizes):
    Layer(device, *sizes).check()


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 16, 128, 2048])
@pytest.mark.parametrize("skewed", [False, True])
def test_model_sizes(tokens, skewed):
    layer = Layer("cuda", tokens, 16, 8, 2048, 768)
    if skewed:
        layer.ids = (torch.rand(tokens, 8, device="cuda") ** 4 * 16).int()
    layer.check()


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_dtypes(device, dtype):
    for scale_dtype, weights_dtype, ids_dtype in zip(
        SCALE_DTYPES, FLOATS * 2, [torch.int32, torch.int64] * 3, strict=True
    ):
        layer = Layer(device, dtype=dtype, scale_dtype=scale_dtype)
        layer.ids, layer.weights = layer.ids.to(ids_dtype), layer.weights.to(weights_dtype)
        layer.check()


@pytest.mark.parametrize("block_size", [(1, 128), (1, 32), (32, 32), (64, 64), (64, 128), (128, 64)], ids=str)
def test_block_sizes(device, block_size):
    for tokens, scale_dtype in [(300, torch.float32), *((9, dtype) for dtype in SCALE_DTYPES)]:
        Layer(device, tokens, 3, 2, inner=192, block_size=block_size, scale_dtype=scale_dtype).check()


@pytest.mark.parametrize("block_size", [(1, -1), (-1, -1)], ids=str)
def test_whole_rows_as_groups(device, block_size):
    for scale_dtype in SCALE_DTYPES:
        with fp8blk.config(backend="native"):
            Layer(device, inner=192, block_size=block_size, scale_dtype=scale_dtype).check()


@pytest.mark.gpu
@pytest.mark.parametrize("on_input", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    ("tokens", "hidden", "inner"), [(301, 256, 128), (1500, 1216, 384), (4099, 512, 1024)]
)
def test_many_rows_give_the_bits_of_few(tokens, hidden, inner, dtype, on_input):
    """With many rows an expert, the first product activates and quantizes its own result."""
    layer = Layer("cuda", tokens, hidden=hidden, inner=inner, dtype=dtype)
    layer.ids[::7, 0], layer.ids[layer.ids == 2] = -1, 6
    layer.check(on_input=on_input)
    layer.x[5, 3] = math.nan
    whole = layer.run(apply_router_weight_on_input=on_input)
    pieces = [
        fp8blk.moe(x, *layer.w13[:2], *layer.w2[:2], ids, weights, apply_router_weight_on_input=on_input)
        for x, ids, weights in zip(*(t.split(60) for t in (layer.x, layer.ids, layer.weights)), strict=True)
    ]
    assert whole.isnan().any(1).nonzero().flatten().tolist() == [5]
    assert_same_bits(whole.nan_to_num(), torch.cat(pieces).nan_to_num())


@pytest.mark.gpu
@pytest.mark.parametrize("num_sms", [None, 1, 5])
@pytest.mark.parametrize(
    "sizes",
    [
        (1, 8, 8, 128, 128),
        (16, 3, 2, 384, 256),
        (17, 4, 3, 4224, 128),
        (32, 2, 2, 256, 4352),
        (65, 40, 5, 640, 384),
        (300, 64, 7, 256, 128),
        (1024, 200, 8, 128, 128),
        (2730, 700, 12, 128, 128),
        (8192, 1100, 8, 128, 128),
    ],
    ids=str,
)
def test_fused_experts_sizes(sizes, num_sms):
    layer = Layer("cuda", *sizes)
    layer.ids[1::5, 0] = -1
    with fp8blk.config(num_sms=num_sms):
        layer.check()
        layer.assert_fused_experts_give_the_bits_of_grouped_products()


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [2, 16, 17, 32, 33, 64, 65, 130])
def test_fused_experts_when_one_expert_gets_every_slot(tokens):
    layer = Layer("cuda", tokens, experts=12)
    layer.ids[:] = 7
    layer.check()
    layer.assert_fused_experts_give_the_bits_of_grouped_products()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("scale_dtype", SCALE_DTYPES, ids=str)
@pytest.mark.parametrize("activation", ["silu", "gelu"])
def test_fused_experts_keywords(activation, scale_dtype, dtype):
    for block_size, on_input in [((128, 128), True), ((256, 128), False)]:
        storage = {"dtype": dtype, "block_size": block_size, "scale_dtype": scale_dtype}
        layer = Layer("cuda", 50, hidden=640, inner=384, **storage)
        layer.ids[::3, 0] = -1
        layer.check(activation, 2.5, on_input)
        layer.assert_fused_experts_give_the_bits_of_grouped_products(
            activation=activation, apply_router_weight_on_input=on_input, combine=on_input
        )


@pytest.mark.gpu
@pytest.mark.parametrize(
    "block_size", [(128, 128), (1, 128), (128, 64), (64, 64), (1, 32), (1, -1), (-1, -1), (128, -1)], ids=str
)
@pytest.mark.parametrize(
    "sizes", [(3, 8, 4, 512, 256), (20, 3, 2, 720, 208), (70, 5, 3, 1152, 1168), (9, 4, 2, 4224, 96)], ids=str
)
def test_fused_experts_recipes(sizes, block_size):
    for scale_dtype, num_sms in [(torch.float32, None), (torch.bfloat16, 2), (torch.int32, None)]:
        layer = Layer("cuda", *sizes, block_size=block_size, scale_dtype=scale_dtype)
        with fp8blk.config(backend="native", num_sms=num_sms):
            layer.check()
            layer.assert_fused_experts_give_the_bits_of_grouped_products()
            layer.assert_fused_experts_give_the_bits_of_grouped_products(
                scale_format="pow2", swiglu_beta=1.0, **layer.biases()
            )


@pytest.mark.parametrize("tokens", [9, 300])
def test_expert_map(device, tokens):
    layer = Layer(device, tokens)
    expert_map = torch.tensor([-1, 5, 0, 6, 2, 2, -7, 1], dtype=torch.int32, device=device)
    ids = torch.randint(-2, 10, layer.ids.shape, device=device)
    keywords = layer.biases()
    layer.ids = torch.where((ids >= 0) & (ids < 8), expert_map[ids.clamp(0, 7)], -1)
    expected = layer.run(**keywords)
    layer.ids = ids
    assert_same_bits(layer.run(expert_map=expert_map, **keywords), expected)
    assert not layer.run(expert_map=expert_map[:0], **keywords).any()


@pytest.mark.parametrize("combine", [True, False])
def test_out(device, combine):
    layer = Layer(device)
    expected = layer.run(combine=combine)
    for striding in STRIDINGS:
        out = restrided(torch.zeros_like(expected), striding)
        assert layer.run(combine=combine, out=out) is out
        assert torch.equal(out, expected), striding
    if combine:
        assert_same_bits(layer.run(out=layer.x), expected)


def test_blocks_that_hold_all_of_w13_but_cut_w2(device):
    Layer(device, 40, hidden=640, block_size=(300, 128)).check()


@pytest.mark.parametrize("tokens", [3, 3000])
def test_no_id_names_an_expert(device, tokens):
    layer = Layer(device, tokens)
    layer.ids[:] = -1
    assert not layer.run().any()


@pytest.mark.gpu
@pytest.mark.parametrize(("tokens", "experts"), [(1025, 1100), (3000, 7), (10_000, 2500)])
def test_sorting_in_several_ctas(tokens, experts):
    Layer("cuda", tokens, experts, 4, 64, 32).check(on_input=True)


@pytest.mark.parametrize("striding", STRIDINGS)
def test_strides(device, striding):
    layer = Layer(device)
    layer.check(arguments=[restrided(t, striding) for t in layer.arguments()])


def test_mostly_other_ranks_experts(device):
    layer = Layer(device, 200)
    layer.ids = torch.randint(-1, 40, (200, 3), device=device).clamp(max=6).int()
    layer.check()
    layer.check(combine=False)


def test_slots_are_summed_in_order(device):
    layer = Layer(device, 40, 8, 5, dtype=torch.float32)
    layer.weights = torch.ones_like(layer.weights)  # so that a fused multiply-add rounds as an add does
    assert_same_bits(layer.run(), sum(layer.run(combine=False).unbind(1)))


@pytest.mark.parametrize(
    "sizes",
    [(0, 4, 2, 128, 128), (3, 4, 0, 128, 128), (3, 4, 2, 128, 0), (3, 4, 2, 0, 128), (3, 0, 2, 128, 128)],
    ids=str,
)
def test_empty(device, sizes):
    tokens, _, top_k, hidden, _ = sizes
    layer = Layer(device, *sizes)
    layer.ids = torch.zeros(tokens, top_k, dtype=torch.int32, device=device)
    for combine, shape in [(True, (tokens, hidden)), (False, (tokens, top_k, hidden))]:
        out = layer.run(combine=combine)
        assert out.shape == shape and not out.any()


@pytest.mark.parametrize("block_size", [(128, 128), (1, -1), (128, 64)], ids=str)
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_non_finite_token_touches_no_other(device, value, block_size):
    layer = Layer(device, inner=256, block_size=block_size)
    clean = layer.run()
    layer.x[0, 7] = value
    out = layer.run()
    assert not out[0].isfinite().any()
    assert_same_bits(out[1:], clean[1:])


def test_unchosen_experts_are_not_read(device):
    layer = Layer(device, inner=96)
    layer.ids = layer.ids // 2 * 2
    clean = layer.run()
    for weight in (layer.w13, layer.w2):
        bits(weight.codes)[1::2], weight.scales[1::2] = 0x7F, math.nan
    assert_same_bits(layer.run(), clean)


@pytest.mark.gpu
@pytest.mark.parametrize("block_size", [(128, 128), (128, 64), (32, 32), (1, -1), (-1, -1)], ids=str)
@pytest.mark.parametrize(
    "sizes",
    [
        (1, 9, 1, 128, 128),
        (1, 70, 8, 2048, 384),
        (2, 64, 6, 4224, 208),
        (1, 20, 13, 720, 48),
        (1, 4, 1, 512, 2960),
        (1, 2, 2, 16384, 128),
    ],
    ids=str,
)
def test_few_tokens(sizes, block_size):
    for dtype, gated in [(torch.bfloat16, True), (torch.float16, False)]:
        layer = Layer("cuda", *sizes, dtype=dtype, block_size=block_size, scale_dtype=dtype, gated=gated)
        keywords = {} if gated else {"activation": "relu2"}
        layer.check(**keywords)
        layer.assert_fused_experts_give_the_bits_of_grouped_products(**keywords)
        layer.ids[:, 1::4] = -1
        keywords |= layer.biases() | {"scale_format": "pow2", "routed_scaling_factor": 2.5}
        layer.assert_fused_experts_give_the_bits_of_grouped_products(**keywords, combine=gated)
        layer.assert_fused_experts_give_the_bits_of_grouped_products(
            **keywords, apply_router_weight_on_input=True
        )
        layer.x[0, 5] = math.inf
        assert layer.run(**keywords)[0].isnan().all()
