"""`route` against the definition in plain Python, and `routed_moe` against its steps."""

import math

import pytest
import torch

import fp8blk
from support.launches import launched_by
from support.moe_layer import Layer
from support.operands import FLOATS, STRIDINGS, restrided
from support.oracle import assert_same_bits

SCORES = {
    "softmax": lambda logits: logits.softmax(-1),
    "sigmoid": torch.sigmoid,
    "sqrtsoftplus": lambda logits: logits.exp().log1p().sqrt(),
}


@pytest.fixture(autouse=True)
def native_kernels():
    with fp8blk.config(backend="native"):
        yield


def best(indices, merits, count):
    return sorted(indices, key=lambda index: (-merits[index], index))[:count]


def check(logits, top_k, **keywords):
    scores = SCORES[keywords.get("scoring", "softmax")](logits.double())
    bias, groups = keywords.get("bias"), keywords.get("groups", 1)
    size, expected = logits.shape[1] // groups, []
    all_merits = logits if bias is None else scores + bias
    for merits in all_merits.tolist():
        members = [range(group * size, (group + 1) * size) for group in range(groups)]
        sums = [sum(merits[e] for e in best(own, merits, 1 if bias is None else 2)) for own in members]
        eligible = [
            e for group in best(range(groups), sums, keywords.get("top_groups", 1)) for e in members[group]
        ]
        expected.append(best(eligible, merits, top_k))
    ids, weights = fp8blk.route(logits, top_k, **keywords)
    assert (ids.dtype, weights.dtype) == (torch.int32, torch.float32)
    if bias is None:
        assert ids.tolist() == expected
    else:  # sums that differ by less than fp32 can show may change places
        gaps = all_merits.gather(1, ids.long()) - all_merits.gather(1, ids.new_tensor(expected).long())
        assert gaps.abs().max() < 5e-7 and all(len(set(row)) == top_k for row in ids.tolist())
    chosen = scores.gather(1, ids.long())
    total = chosen.sum(1, keepdim=True) if keywords.get("renormalize", True) else 1
    torch.testing.assert_close(weights.double(), chosen / total, rtol=1e-5, atol=0)


def test_by_hand(device):
    logits = torch.tensor([[1.0, 4, 2, 1]], device=device).log()
    ids, weights = fp8blk.route(logits, 3, renormalize=False)
    assert ids.tolist() == [[1, 2, 0]] and weights.tolist() == [pytest.approx([0.5, 0.25, 0.125])]
    # The scores are 1/2, 4/5, 2/3 and 1/2. The bias lifts the second pair, and is not in the weights.
    bias = torch.tensor([0, 0, 0, 0.25], device=device)
    ids, weights = fp8blk.route(logits, 2, scoring="sigmoid", bias=bias, groups=2, top_groups=1)
    assert ids.tolist() == [[3, 2]] and weights.tolist() == [pytest.approx([3 / 7, 4 / 7])]


@pytest.mark.parametrize("scoring", SCORES)
@pytest.mark.parametrize(
    ("experts", "top_k", "groups", "top_groups"),
    [
        (1, 1, 1, 1),
        (8, 2, 8, 3),
        (60, 4, 3, 1),
        (128, 8, 4, 4),
        (160, 6, 8, 3),
        (256, 8, 8, 4),
        (384, 32, 1, 1),
        (1024, 10, 32, 5),
    ],
)
def test_against_the_definition(device, scoring, experts, top_k, groups, top_groups):
    for dtype in FLOATS:
        logits, bias = (
            torch.randn(5, experts, device=device).to(dtype),
            torch.randn(experts, device=device) / 10,
        )
        check(logits, top_k, scoring=scoring)
        check(logits, top_k, scoring=scoring, renormalize=False, bias=bias)
        check(logits, top_k, scoring=scoring, groups=groups, top_groups=top_groups)
        check(logits, top_k, scoring=scoring, bias=bias - 2, groups=groups, top_groups=top_groups)


def test_ties_and_masked_experts(device):
    logits = torch.randint(-2, 1, (9, 96), device=device) * torch.randn(9, 96, device=device).sign()
    logits[0, 3:], logits[1] = -math.inf, 90
    check(logits, 7)
    assert fp8blk.route(logits[1:2], 3, bias=torch.ones(96, device=device))[0].tolist() == [[0, 1, 2]]
    check(logits, 7, scoring="sigmoid", groups=6, top_groups=2)


@pytest.mark.parametrize("scoring", SCORES)
def test_nan_stays_in_its_token(device, scoring):
    logits = torch.randn(3, 64, device=device)
    keywords = {"scoring": scoring, "bias": torch.randn(64, device=device), "groups": 4, "top_groups": 2}
    clean = fp8blk.route(logits, 4, **keywords)
    logits[0, 50], logits[1] = -math.nan, math.nan
    ids, weights = fp8blk.route(logits, 4, **keywords)
    assert weights[:2].isnan().all() and ids[1].tolist() == [0, 1, 2, 3] and len(ids[0].unique()) == 4
    assert torch.equal(ids[2], clean[0][2]) and torch.equal(weights[2], clean[1][2])


@pytest.mark.parametrize("striding", STRIDINGS)
def test_strides_and_padding(device, striding):
    logits, bias = torch.randn(6, 40, device=device).bfloat16(), torch.randn(40, device=device)
    ids, weights = fp8blk.route(logits, 3, bias=bias)
    is_padding = (torch.arange(12, device=device) % 6 == 0)[::2]
    ids[is_padding], weights[is_padding], logits[0] = -1, 0, math.nan
    got = fp8blk.route(restrided(logits, striding), 3, bias=restrided(bias, striding), is_padding=is_padding)
    assert torch.equal(got[0], ids) and torch.equal(got[1], weights)


def test_empty(device):
    for tokens, experts, top_k in [(0, 4, 2), (3, 4, 0), (3, 0, 0)]:
        ids, weights = fp8blk.route(torch.ones(tokens, experts, device=device), top_k)
        assert ids.shape == weights.shape == (tokens, top_k)


def test_more_than_the_kernel_takes(device):
    with fp8blk.config(backend="auto"):
        check(torch.randn(2, 1100, device=device), 40, groups=50, top_groups=3)


def eighths(*shape, like):
    """Values whose products sum exactly, in any order."""
    return (torch.randint(-3, 4, shape, device=like.device) / 8).to(like.dtype)


def assert_routed_moe_is_its_steps(layer, router, choice, router_bias=None, fp32_logits=False, **keywords):
    top_k = layer.ids.shape[1]
    logits = layer.x.double() @ router.double().T + (0 if router_bias is None else router_bias)
    layer.ids, layer.weights = fp8blk.route(
        logits.to(torch.float32 if fp32_logits else layer.x.dtype), top_k, **choice
    )
    x, *experts, _, _ = layer.arguments()
    got = fp8blk.routed_moe(
        x,
        router,
        *experts,
        top_k,
        router_bias=router_bias,
        fp32_logits=fp32_logits,
        block_size=layer.block_size,
        **choice,
        **keywords,
    )
    assert_same_bits(got, layer.run(**keywords))


@pytest.mark.parametrize("tokens", [1, 7, 32, 33])
def test_routed_moe(device, tokens):
    check_routed_moe(device, tokens, 12, 3, 256)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 13, 32, 33, 192, 3000])
@pytest.mark.parametrize("sizes", [(128, 8, 2304), (160, 6, 512), (300, 16, 144)], ids=str)
def test_routed_moe_with_many_experts(tokens, sizes):
    check_routed_moe("cuda", tokens, *sizes)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [64, 65, 129, 192, 193])
@pytest.mark.parametrize("num_sms", [None, 3])
def test_routed_moe_with_experts_that_all_or_no_tokens_choose(tokens, num_sms):
    layer = Layer("cuda", tokens, 40, 4, 256)
    layer.x, router = eighths(tokens, 256, like=layer.x), eighths(40, 256, like=layer.x)
    for favourites, shunned in [([0, 39], [5]), ([20], [0, 1, 3, 39])]:
        bias = torch.zeros(40, device="cuda")
        bias[favourites], bias[shunned] = 1024, -1024
        with fp8blk.config(num_sms=num_sms):
            assert_routed_moe_is_its_steps(layer, router, {"scoring": "sigmoid"}, bias, True)
            assert_routed_moe_is_its_steps(layer, router, {"is_padding": bias.new_ones(tokens).bool()})


def check_routed_moe(device, tokens, experts, top_k, hidden):
    for dtype, num_sms in [(torch.bfloat16, None), (torch.float16, 2)]:
        layer = Layer(device, tokens, experts, top_k, hidden, dtype=dtype)
        layer.x, router = eighths(tokens, hidden, like=layer.x), eighths(experts, hidden, like=layer.x)
        choice = {
            "scoring": "sigmoid",
            "bias": torch.randn(experts, device=device) / 10,
            "groups": 4,
            "top_groups": 2,
            "is_padding": torch.arange(tokens, device=device) % 5 == 3,
        }
        with fp8blk.config(num_sms=num_sms):
            assert_routed_moe_is_its_steps(layer, router, {})
            assert_routed_moe_is_its_steps(
                layer,
                router,
                choice,
                eighths(experts, like=router),
                True,
                swiglu_limit=7.0,
                routed_scaling_factor=2.5,
                **layer.biases(),
            )


@pytest.mark.parametrize("tokens", [1, 5, 70])
def test_routed_moe_beyond_the_usual(device, tokens):
    for hidden, dtype, block_size in [
        (256, torch.bfloat16, (128, 128)),
        (256, torch.bfloat16, (1, -1)),
        (203, torch.float32, (128, 128)),
    ]:
        layer = Layer(device, tokens, hidden=hidden, dtype=dtype, block_size=block_size)
        layer.x, router = eighths(tokens, hidden, like=layer.x), eighths(9, hidden, like=layer.x)
        expert_map = torch.tensor([-1, 5, 0, 6, 2, 2, -1, 1, 3], dtype=torch.int32, device=device)
        assert_routed_moe_is_its_steps(layer, router, {}, expert_map=expert_map, **layer.biases())
        assert_routed_moe_is_its_steps(layer, router[:6].float(), {})
        assert_routed_moe_is_its_steps(layer, restrided(router[:6], "misaligned"), {})
        assert_routed_moe_is_its_steps(layer, router[:6], {}, apply_router_weight_on_input=True)
        assert_routed_moe_is_its_steps(layer, router, {}, expert_map=expert_map * 0 - 1)


@pytest.mark.gpu
def test_a_routed_token_has_the_same_bits_in_any_batch():
    layer = Layer("cuda", 2000, 128, 8, 1024)
    router = torch.randn(128, 1024, device="cuda").bfloat16()

    def run(tokens):
        return fp8blk.routed_moe(layer.x[:tokens], router, *layer.arguments()[1:5], 8, fp32_logits=True)

    for tokens in (1, 20, 100):
        assert_same_bits(run(tokens), run(2000)[:tokens])
    if torch.cuda.get_device_capability() == (9, 0):
        assert sum("fp8blk" in name for name in launched_by([lambda: run(16)])) == 3
