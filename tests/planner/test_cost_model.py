"""What any sound fit of the cost constants gives. These are estimates: nothing here is timed."""

import itertools

import pytest

from support.host_module import host

H100_SMS = 132
LAYERS = [(576, 7168), (2112, 7168), (7168, 2048), (4096, 4096), (24576, 1536), (7168, 16384)]


def chosen_microseconds(m, n, k, **keywords):
    request = host.Request(m, n, k, **keywords)
    return request.estimate(request.choose())


@pytest.mark.parametrize("can_quantize", [False, True], ids=["gemm", "linear"])
@pytest.mark.parametrize("m", [1, 8, 16])
@pytest.mark.parametrize("n", [256, 576])
def test_decode_on_a_narrow_layer_splits_k(m, n, can_quantize):
    assert host.Request(m, n, 7168, can_quantize=can_quantize).choose().splits > 1


@pytest.mark.parametrize(("n", "k"), [(n, k) for n, k in LAYERS if n >= 4096])
def test_prefill_uses_large_tiles_on_every_sm(n, k):
    plan = host.Request(4096, n, k).choose()
    variant = host.variants[plan.variant]
    assert variant.tokens * variant.weights >= 128 * 128 and plan.splits == 1, plan
    assert plan.clusters * plan.cluster_rows * plan.cluster_columns == H100_SMS, plan


@pytest.mark.parametrize(("n", "k"), LAYERS)
def test_fewer_choices_are_never_faster(n, k):
    for m in (1, 64, 512, 4096):
        free = chosen_microseconds(m, n, k)
        assert free <= chosen_microseconds(m, n, k, batch_invariant=True)
        assert free < chosen_microseconds(m, n, k, num_sms=8)


@pytest.mark.parametrize("can_quantize", [False, True], ids=["gemm", "linear"])
@pytest.mark.parametrize("rows", [range(1, 301), range(1000, 1051)], ids=["to 300", "around 1025"])
@pytest.mark.parametrize(("n", "k"), [*LAYERS, (4096, 7168), (32768, 512), (10240, 5120), (51200, 5120)])
def test_no_cliff_over_m(n, k, rows, can_quantize):
    """One more row costs no more than a tile's rows do now, counting up to 128, and never saves much."""
    times = {m: chosen_microseconds(m, n, k, can_quantize=can_quantize) for m in rows}
    for m, next_m in itertools.pairwise(rows):
        plan = host.Request(next_m, n, k, can_quantize=can_quantize).choose()
        # With few rows the time is mostly the weights', which a second tile must not pay again.
        most = 1 + min(min(host.variants[plan.variant].tokens, 128) / m, 0.5)
        assert 0.95 <= times[next_m] / times[m] <= most, (m, times[m], times[next_m], plan)
