import itertools
import random

from support.host_module import host

LARGEST = 2**31 - 1


def test_divide_is_exact_at_the_edges():
    chooser = random.Random(0)
    near_powers = [2**bits + step for bits in range(1, 31) for step in (-1, 0, 1)]
    scattered = [chooser.randrange(1, 2 ** chooser.randint(8, 31)) for _ in range(2000)]
    for divisor in (*range(1, 1100), *near_powers, *scattered, LARGEST - 1, LARGEST):
        # A rounded multiplier first goes wrong just below a multiple, and most near the top of the range.
        most = LARGEST // divisor
        multiples = [divisor * times for times in (0, 1, 2, chooser.randint(0, most), most - 1, most)]
        for value in (*(each + step for each in multiples for step in (-1, 0, 1)), LARGEST):
            if 0 <= value <= LARGEST:
                assert host.divide(value, divisor) == value // divisor, (value, divisor)


def test_split_points_share_out_k_evenly():
    for k_blocks in (*range(1, 300), 2**24 - 1, 2**24):
        for splits in range(1, min(k_blocks, 8) + 1):
            points = [host.split_point(k_blocks, splits, rank) for rank in range(splits + 1)]
            shares = [end - begin for begin, end in itertools.pairwise(points)]
            assert (points[0], points[-1]) == (0, k_blocks), (k_blocks, splits)
            assert min(shares) >= 1 and max(shares) - min(shares) <= 1, (k_blocks, splits)
