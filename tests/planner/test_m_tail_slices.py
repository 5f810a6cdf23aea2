"""Tiles and their slices of the M tail, together, must give each element of the result once."""

import numpy as np
import pytest

from support.host_module import host

SLAB_ROWS = 64


def plans_with_m_tail(request):
    return [plan for plan in request.candidates() if host.variants[plan.variant].has_m_tail]


@pytest.mark.parametrize("m", [257, 264, 385, 513, 521, 528, 1025, 1041, 1055, 2100])
@pytest.mark.parametrize("n", [1, 100, 577, 2112])
def test_each_element_is_stored_once(m, n):
    request = host.Request(m, n, 512)
    assert plans_with_m_tail(request)
    for plan in plans_with_m_tail(request):
        variant, stored = host.variants[plan.variant], np.zeros((m, n), dtype=int)
        for _, row, end, column in request.tiles(plan, []):
            assert row + variant.tokens <= end < m, plan  # the kernel counts on whole tiles
            stored[row : row + variant.tokens, column : column + variant.weights] += 1
            first, rows, weight, own_weight = request.m_tail_slice(plan, row)
            assert end <= first < m and first + rows <= m, plan  # its scales are read even if it has no rows
            assert 0 <= weight <= own_weight < weight + SLAB_ROWS <= variant.weights and weight % 16 == 0, (
                plan
            )
            stored[first : first + max(rows, 0), column + own_weight : column + weight + SLAB_ROWS] += 1
        assert (stored == 1).all(), plan


@pytest.mark.parametrize("m", [1, 127, 256, 1024, 1280])
def test_no_rows_to_take_along(m):
    assert plans_with_m_tail(host.Request(m, 4096, 4096)) == []


def test_only_a_dense_product_with_one_weight_has_an_m_tail():
    for batches, routing in [(2, host.Routing.dense), (1, host.Routing.masked), (1, host.Routing.grouped)]:
        assert plans_with_m_tail(host.Request(1025, 4096, 4096, batches, routing)) == []


def test_an_m_tail_goes_with_neither_a_split_nor_the_streaming_quantizer():
    plans = plans_with_m_tail(host.Request(513, 576, 7168, can_quantize=True))
    assert {(plan.splits, plan.quantizer_sms) for plan in plans} == {(1, 0)}
