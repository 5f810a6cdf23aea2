"""What every plan must satisfy, whatever the variants and the cost constants."""

import math
import random
from types import SimpleNamespace

import pytest

from support.host_module import host

H100_SMS, H100_SHARED_BYTES, MAX_CLUSTER = 132, 227 * 1024, 8
DENSE, MASKED, GROUPED = host.Routing.dense, host.Routing.masked, host.Routing.grouped


def random_arguments(chooser):
    pick = chooser.choice
    m = pick((1, 2, 7, 16, 17, 33, 64, 65, 128, 129, 257, 300, 1025, 4096, 70001))
    n = pick((1, 8, 63, 64, 129, 576, 2112, 7168, 151936))
    k = pick((1, 32, 100, 128, 129, 576, 1024, 7168, 25600))
    routing, batches = pick(
        [(DENSE, 1)] * 5
        + [(DENSE, 3), (DENSE, 128), (MASKED, 1), (MASKED, 32), (GROUPED, 8), (GROUPED, 1025)]
    )
    # A whole dimension reaches the planner as a block at least as large.
    block_n = pick((128, 128, 128, 1, 3, 16, 32, 48, 64, 192, 256, n))
    block_k = pick((128, 128, 128, 32, 64, 96, 160, 256, k))
    return {
        "m": m,
        "n": n,
        "k": k,
        "batches": batches,
        "routing": routing,
        "expected_m": m if routing == DENSE else chooser.randint(1, m),
        "block_size": (block_n, block_k),
        "can_quantize": routing == DENSE and pick((False, True)),
        "scale_is_given": pick((False, False, True)),
        "batch_invariant": pick((False, False, True)),
        "num_sms": pick((0, 0, 0, 0, 1, 2, 3, 7, 64, 131, 132, 1000)),
    }


@pytest.fixture(scope="module")
def cases():
    chooser, cases = random.Random(0), []
    for arguments in (random_arguments(chooser) for _ in range(1500)):
        request = host.Request(**arguments)
        cases.append(SimpleNamespace(**arguments, arguments=arguments, plans=request.candidates()))
    return cases


@pytest.fixture(scope="module")
def plans(cases):
    """Each candidate as (its request's arguments, plan, variant)."""
    variants = host.variants
    return [(case, plan, variants[plan.variant]) for case in cases for plan in case.plans]


def cluster_size(plan):
    return plan.splits * plan.cluster_rows * plan.cluster_columns


def test_every_request_has_a_candidate(cases):
    assert [case.arguments for case in cases if not case.plans] == []


def test_every_variant_is_a_candidate_somewhere(plans):
    swiglu = host.Request(4096, 1536, 2048, 8, GROUPED, 512, swiglu=True).candidates()
    assert {(plan.splits, plan.cluster_rows) for plan in swiglu} == {(1, 1)}
    assert {plan.variant for _, plan, _ in plans} | {plan.variant for plan in swiglu} == set(
        range(len(host.variants))
    )


@pytest.mark.parametrize("m", [100, 300, 4096])
def test_a_swiglu_product_never_splits_k(m):
    assert {plan.splits for plan in host.Request(m, 512, 7168, swiglu=True).candidates()} == {1}


def test_plans_fit_shared_memory(plans):
    for case, plan, variant in plans:
        codes = plan.stages * (variant.tokens + variant.weights) * 128
        assert plan.stages >= 3 and codes < plan.shared_bytes <= H100_SHARED_BYTES, (case.arguments, plan)


def test_plans_respect_num_sms(plans):
    for case, plan, _ in plans:
        most = min(case.num_sms or H100_SMS, H100_SMS)
        assert 1 <= plan.clusters * cluster_size(plan) <= most, (case.arguments, plan)


def test_clusters_either_split_or_multicast(plans):
    for case, plan, _ in plans:
        assert {plan.cluster_rows, plan.cluster_columns} <= {1, 2}, (case.arguments, plan)
        assert plan.splits in (1, cluster_size(plan)), (case.arguments, plan)
        assert cluster_size(plan) <= MAX_CLUSTER, (case.arguments, plan)


def test_batch_invariant_plans_never_split(plans):
    assert {plan.splits for case, plan, _ in plans if case.batch_invariant} == {1}


def test_split_plans_give_each_cta_one_tile_and_some_of_k(plans):
    split = [(case, plan, variant) for case, plan, variant in plans if plan.splits > 1]
    assert split
    for case, plan, variant in split:
        tiles = case.batches * math.ceil(case.m / variant.tokens) * math.ceil(case.n / variant.weights)
        assert case.routing == DENSE and plan.single_tile and plan.clusters == tiles, (case.arguments, plan)
        assert plan.splits <= math.ceil(case.k / 128), (case.arguments, plan)


def test_plans_serve_the_block_size(plans):
    """Values to which the kernel applies one scale must lie in one block."""
    for case, plan, variant in plans:
        block_n, block_k = case.block_size
        scales_columns = block_k >= case.k > 128  # one scale for a row, which the epilogue applies
        assert block_n >= case.n or scales_columns or block_n % variant.weights_per_scale == 0, (
            case.arguments,
            plan,
        )
        assert block_k >= case.k or block_k % (128 // variant.parts) == 0, (case.arguments, plan)


def test_batch_invariant_plans_promote_alike_at_every_m(cases):
    for case in cases[:300]:
        parts = {
            host.variants[plan.variant].parts
            for m in (1, 100, 5000)
            for plan in host.Request(
                **case.arguments | {"m": m, "expected_m": m, "batch_invariant": True}
            ).candidates()
        }
        assert len(parts) == 1, case.arguments


def test_kernels_quantize_only_what_they_can(plans):
    quantizing = [(case, plan, variant) for case, plan, variant in plans if variant.quantizes]
    assert quantizing
    for case, plan, variant in quantizing:
        assert case.can_quantize and case.batches == 1, (case.arguments, plan)
        finds_scales = case.block_size[1] == 128 // variant.parts and not case.scale_is_given
        if variant.swap_ab:
            assert finds_scales and plan.cluster_rows == plan.cluster_columns == 1, (case.arguments, plan)
            assert case.m <= (128 if plan.single_tile else variant.tokens), (case.arguments, plan)
        else:
            assert finds_scales or case.scale_is_given, (case.arguments, plan)
            assert cluster_size(plan) == plan.cluster_columns == 2 and plan.stages <= 4, (
                case.arguments,
                plan,
            )


@pytest.mark.parametrize("routing", [MASKED, GROUPED])
@pytest.mark.parametrize("rows", [8, 11, 16, 22, 32])
def test_an_experts_usual_rows_fit_one_tile(rows, routing):
    plan = host.Request(4096, 2048, 768, 128, routing, rows).choose()
    assert host.variants[plan.variant].tokens >= 1.5 * rows, plan


def test_only_swap_ab_quantizing_variants_share_blocks(plans):
    """In any other, a stage would wait for arrivals that never come."""
    sharing = [variant for _, plan, variant in plans if plan.quantizers_share_blocks]
    assert sharing and all(variant.quantizes and variant.swap_ab for variant in sharing)


def test_linear_splits_as_gemm_does(cases):
    """Or `linear` would not give the bits of `quantize` and then `gemm`."""
    decode = [
        {"m": m, "n": n, "k": k}
        for m in range(1, 18)
        for n in (128, 576, 2112, 4096, 7168)
        for k in (512, 2048, 7168)
    ]
    for arguments in (*decode, *(case.arguments for case in cases if case.can_quantize)):
        gemm, linear = (host.Request(**arguments | {"can_quantize": can}).choose() for can in (False, True))
        assert linear.splits == gemm.splits, arguments


def test_choice_has_the_least_estimate(cases):
    for case in cases:
        request = host.Request(**case.arguments)
        chosen = request.choose()
        rivals = [plan for plan in case.plans if not case.can_quantize or plan.splits == chosen.splits]
        estimates = [request.estimate(plan) for plan in rivals]
        assert all(0 < estimate < math.inf for estimate in estimates), case.arguments
        assert request.estimate(chosen) == min(estimates), case.arguments
        assert repr(chosen) in map(repr, rivals), case.arguments


def test_the_streaming_quantizer_leaves_sms_to_the_gemm(plans):
    streamed = [(case, plan) for case, plan, _ in plans if plan.quantizer_sms]
    assert streamed
    for case, plan in streamed:
        assert case.can_quantize and case.batches == 1 and case.block_size[1] == 128, (case.arguments, plan)
        assert case.num_sms == 0 and plan.splits == 1 and not case.scale_is_given, (case.arguments, plan)
        assert plan.quantizer_sms <= H100_SMS // 2, (case.arguments, plan)
        assert plan.quantizer_sms % cluster_size(plan) == 0, (case.arguments, plan)


@pytest.mark.parametrize("inner, k", [(25600, 5120), (18432, 7168), (12288, 4096)])
@pytest.mark.parametrize("m, fused", [(1, False), (16, False), (1024, True), (4096, True), (16384, True)])
def test_the_gate_is_fused_at_a_prefill_and_not_at_a_decode(m, inner, k, fused):
    assert host.Request(m, 2 * inner, k).gains_from_swiglu() == fused


@pytest.mark.parametrize("m, n, k", [(4096, 51200, 5120), (4096, 4096, 7168), (8192, 24576, 4096)])
def test_a_swiglu_product_is_expected_to_take_about_as_long_as_a_plain_one(m, n, k):
    plain, swiglu = (host.Request(m, n, k, swiglu=swiglu) for swiglu in (False, True))
    assert swiglu.estimate(swiglu.choose()) == pytest.approx(plain.estimate(plain.choose()), rel=0.1)
