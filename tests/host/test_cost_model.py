"""What any sound fit of the cost constants gives. These are estimates: nothing here is timed."""

import itertools

import pytest
from host_module import host

H100_SMS = 132
LAYERS = [(576, 7168), (2112, 7168), (7168, 2048), (4096, 4096), (24576, 1536), (7168, 16384)]
# Where 1024 rows fill whole waves of tiles. The flag is for `linear`.
STEPS_AFTER_1024 = {(4096, 4096, False): "21%", (4096, 4096, True): "20%"}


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
@pytest.mark.parametrize(("n", "k"), LAYERS)
def test_no_cliff_over_m(n, k, rows, can_quantize, request):
    """One more row costs at most a tile's rows at the present cost of a row, and never saves much."""
    if 1025 in rows and (n, k, can_quantize) in STEPS_AFTER_1024:
        reason = (
            f"one more row than 1024 costs {STEPS_AFTER_1024[n, k, can_quantize]}; a tile's worth is 12.5%"
        )
        request.applymarker(pytest.mark.xfail(reason=reason, raises=AssertionError, strict=True))
    times = {m: chosen_microseconds(m, n, k, can_quantize=can_quantize) for m in rows}
    for m, next_m in itertools.pairwise(rows):
        plan = host.Request(next_m, n, k, can_quantize=can_quantize).choose()
        # With few rows the time is mostly the weights', which a second tile must not pay again.
        most = 1 + min(host.variants[plan.variant].tokens / m, 0.5)
        assert 0.95 <= times[next_m] / times[m] <= most, (m, times[m], times[next_m], plan)
