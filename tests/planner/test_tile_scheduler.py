import itertools
import random

import pytest

from support.host_module import host

INT_MIN, INT_MAX = -(2**31), 2**31 - 1
DENSE, MASKED, GROUPED = host.Routing.dense, host.Routing.masked, host.Routing.grouped


def plans_of_each_grid(request):
    """The scheduler sees only these fields of a plan."""
    plans = {}
    for plan in request.candidates():
        variant = host.variants[plan.variant]
        if not variant.has_m_tail:  # test_m_tail_slices.py has those
            plans[
                variant.tokens, variant.weights, plan.cluster_rows, plan.cluster_columns, plan.raster_group
            ] = plan
    assert plans
    return plans.values()


def check(m, n, routing, rows, ranges, **keywords):
    """Every plan must cover each batch's `(begin, end)` rows once, and reach no other row."""
    request = host.Request(m, n, 512, len(ranges), routing, **keywords)
    for plan in plans_of_each_grid(request):
        variant = host.variants[plan.variant]
        expected = [
            [batch, row, end, column]
            for batch, (begin, end) in enumerate(ranges)
            for row in range(begin, end, variant.tokens)
            for column in range(0, n, variant.weights)
        ]

        def rectangle(tile, height=variant.tokens):
            batch, row, end, column = tile
            return batch, row, min(end, row + height), column

        tiles = request.tiles(plan, rows)
        assert sorted(tile for tile in tiles if tile[1] < tile[2] and tile[3] < n) == expected, plan

        if routing != DENSE:
            full, light = request.full_and_light_tiles(plan, rows)
            assert sorted(map(rectangle, full + light)) == sorted(map(rectangle, tiles)), plan
            assert all(2 * (end - row) <= variant.tokens * plan.cluster_rows for _, row, end, _ in light), (
                plan
            )

        # Tiles over the edge are there only to fill a cluster, whose CTAs must agree on what they share.
        size = plan.cluster_rows * plan.cluster_columns
        assert len(tiles) % size == 0, plan
        for first in range(0, len(tiles), size):
            batch, row, end, column = tiles[first]
            assert 0 <= row < end <= m and 0 <= column < n, plan
            assert tiles[first : first + size] == [
                [batch, row + down * variant.tokens, end, column + across * variant.weights]
                for across in range(plan.cluster_columns)
                for down in range(plan.cluster_rows)
            ], plan
        if plan.single_tile:
            assert len(tiles) == plan.clusters * size, plan


def check_masked(m, n, counts, **keywords):
    check(m, n, MASKED, counts, [(0, min(max(count, 0), m)) for count in counts], **keywords)


def check_grouped(m, n, offsets, **keywords):
    ends = [min(max(offset, 0), m) for offset in offsets]
    check(m, n, GROUPED, offsets, list(itertools.pairwise([0, *ends])), **keywords)


@pytest.mark.parametrize("m", [1, 16, 17, 65, 128, 257, 700])
@pytest.mark.parametrize("n", [1, 64, 129, 576, 1001])
def test_dense(m, n):
    check(m, n, DENSE, [], [(0, m)])


@pytest.mark.parametrize("block_size", [(1, 128), (1, 32), (64, 128)], ids=str)
def test_dense_with_other_blocks(block_size):
    check(333, 777, DENSE, [], [(0, 333)], block_size=block_size)


def test_dense_quantizing():
    check(7, 777, DENSE, [], [(0, 7)], can_quantize=True)


@pytest.mark.parametrize("m", [4097, 4096 + 600])
def test_short_last_raster_group(m):
    """With `expected_m` under N the rows go in rasterization groups, of which these M need two."""
    check(m, 300, DENSE, [], [(0, m)], expected_m=300)


@pytest.mark.parametrize(("batches", "m"), [(2, 300), (31, 17), (33, 65), (128, 3)])
def test_batched(batches, m):
    check(m, 200, DENSE, [], [(0, m)] * batches)


COUNTS = {
    "ragged": [1, 15, 16, 17, 63, 64, 65, 127, 128, 129, 255, 257, 300],
    "empty at both ends": [0, 0, 5, 0, 0, 200, 0],
    "all empty": [0] * 40,
    "only the last": [0] * 69 + [130],
    "one expert": [77],
}


@pytest.mark.parametrize("expected_m", [1, 300])
@pytest.mark.parametrize("counts", COUNTS.values(), ids=COUNTS)
def test_experts(counts, expected_m):
    check_masked(300, 200, counts, expected_m=expected_m)
    check_grouped(sum(counts) + 300, 200, list(itertools.accumulate(counts)), expected_m=expected_m)


@pytest.mark.parametrize("experts", [1024, 1025, 2051])
def test_many_experts(experts):
    counts = random.Random(experts).choices([0, 1, 17, 70], weights=[20, 4, 1, 1], k=experts - 1) + [3]
    check_masked(70, 70, counts, expected_m=70)
    check_grouped(sum(counts), 70, list(itertools.accumulate(counts)), expected_m=70)


def test_counts_out_of_range_are_clamped():
    check_masked(150, 200, [-1, 151, INT_MIN, 7, INT_MAX, -200, 150, 10**6])


@pytest.mark.parametrize(
    "offsets",
    [[100, 40, 200], [300, 0, 300, 0, 300], [100, 301, 5000], [-5, 20, -1, 90], [INT_MAX, INT_MIN, INT_MAX]],
    ids=str,
)
def test_offsets_that_fall_or_overshoot_are_clamped(offsets):
    check_grouped(300, 200, offsets)


@pytest.mark.parametrize("expected_m", [1, 300])
def test_listed_runs_come_in_any_order_and_are_clamped(expected_m):
    runs = [(400, 465, 2), (0, 3, 5), (4, 4, 1), (8, 300, 2), (470, 9999, 77), (310, 320, 0)]
    request = host.Request(500, 200, 512, 6, GROUPED, expected_m, listed_runs=5)
    for plan in plans_of_each_grid(request):
        variant = host.variants[plan.variant]
        expected = [
            [min(weight, 5), row, min(end, 500), column]
            for begin, end, weight in runs[:5]
            for row in range(begin, min(end, 500), variant.tokens)
            for column in range(0, 200, variant.weights)
        ]
        tiles = request.tiles(plan, [len(runs), *itertools.chain(*runs)])
        assert sorted(tile for tile in tiles if tile[1] < tile[2] and tile[3] < 200) == sorted(expected), plan
        assert request.tiles(plan, [0]) == []


@pytest.mark.parametrize(
    ("m", "n", "batches"),
    [
        (1, 7168, 1),
        (129, 576, 1),
        (700, 1001, 1),
        (4096, 576, 1),
        (9000, 9001, 1),
        (40, 151936, 1),
        (70, 200, 9),
    ],
)
def test_the_short_way_to_a_first_tile_agrees(m, n, batches):
    request = host.Request(m, n, 8192, batches)
    for plan in request.candidates():
        tiles, size = request.tiles(plan, []), plan.cluster_rows * plan.cluster_columns
        for cluster, rank in itertools.product(range(plan.clusters), range(size * plan.splits)):
            assert request.first_tile(plan, cluster, rank) == tiles[cluster * size + rank % size], plan


@pytest.mark.parametrize(
    ("m", "n", "k"), [(257, 576, 100), (1025, 4096, 640), (4100, 576, 1153), (9000, 9001, 896)]
)
def test_the_token_stream_makes_each_piece_once_with_a_flag_of_its_own(m, n, k):
    request = host.Request(m, n, k, can_quantize=True)
    expected = list(itertools.product(range(-(-m // 32)), range(-(-k // 128))))
    plans = [plan for plan in request.candidates() if plan.quantizer_sms]
    assert plans
    for plan in plans[::7]:
        pieces = request.streamed_pieces(plan)
        assert sorted((row, block) for row, block, _ in pieces) == expected, plan
        assert sorted(flag for *_, flag in pieces) == list(range(len(expected))), plan
