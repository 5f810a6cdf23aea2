"""The MXFP8 kernel's tiles wait for just the tokens that they read, and all of those are made."""

import itertools
from collections import Counter

import pytest

from support.host_module import host

PIECE_ROWS, SECTION_K, HEAD_SECTIONS = 16, 512, 2


@pytest.fixture(
    params=itertools.product(
        [(1024, 2048, 2048), (1025, 2112, 7168), (4099, 7168, 2064), (9000, 24576, 2560)], [0, 1, 7]
    ),
    ids=str,
)
def streams(request):
    (m, n, k), num_sms = request.param
    found = host.mxfp8_streams(m, n, k, num_sms)
    assert found
    return [(m, k, *stream) for stream in found]


def test_the_head_and_the_pieces_cover_the_tokens_once(streams):
    for m, k, head_rows, sections, pieces, _ in streams:
        head = itertools.product(
            range(0, head_rows, PIECE_ROWS), range(0, HEAD_SECTIONS * SECTION_K, SECTION_K)
        )
        made = [*head, *((row, column) for _, row, column in pieces)]
        assert sorted(made) == list(itertools.product(range(0, m, PIECE_ROWS), range(0, k, SECTION_K)))
        assert [section for section, _ in itertools.groupby(piece[0] for piece in pieces)] == list(
            range(HEAD_SECTIONS, sections)
        )


def test_a_tile_waits_for_every_piece_of_its_rows_and_for_none_that_never_comes(streams):
    for m, k, _, _, pieces, ctas in streams:
        section_of = {(row, column): section for section, row, column in pieces}
        sizes = Counter(section_of.values())
        for row, row_end, first_section, awaited in {tuple(tile) for tiles in ctas for tile in tiles}:
            for section, column in enumerate(range(0, k, SECTION_K), first_section):
                in_head = section < HEAD_SECTIONS
                assert in_head or sizes[section] == awaited
                for piece_row in range(row, min(row_end, m), PIECE_ROWS):
                    assert section_of.get((piece_row, column)) == (None if in_head else section)


def test_a_cta_never_goes_back_to_an_earlier_raster_group(streams):
    """It takes every section before the last one that it has seen as made."""
    for *_, ctas in streams:
        for tiles in ctas:
            sections = [tile[2] for tile in tiles]
            assert sections == sorted(sections)
