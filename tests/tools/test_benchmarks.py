"""The parts of benchmarks/ that need no GPU: ratios, reports, references and the handling of failures."""

import math
import sys
from pathlib import Path

import pytest
import torch

# benchmarks/ is not in the wheel. Appended, so that nothing in the checkout shadows an installed package.
sys.path.append(str(Path(__file__).resolve().parents[2]))

from benchmarks.__main__ import main
from benchmarks.mixture import random_routing
from benchmarks.report import jumps
from benchmarks.suites import Selection
from fp8blk._command.bench import operands, peers, tables, timing
from fp8blk._command.bench.contest import Contest, Entrant
from fp8blk._command.bench.results import Outcome, Results, Row, mean_speedup


def gemm_row(ours, *others, m=1, band="M<=32"):
    return Row("gemm", "gemm", "576x7168", m, band, [Outcome("fp8blk", "ours", value=ours), *others])


def peer(value, name="D", status="ok", message=""):
    return Outcome(name, "peer", status, value, message=message)


def test_ratio_is_to_the_fastest_peer_that_was_right():
    row = gemm_row(
        10.0,
        peer(15.0),
        peer(12.0, "L"),
        peer(1.0, "S", "wrong"),
        peer(None, "F", "refused"),
        Outcome("cutlass", "extra", value=2.0),
        Outcome("bf16", "bf16", value=3.0),
        Outcome("read", "floor", value=5.0),
    )
    assert [row.speedup(role) for role in ("peer", "bf16", "floor")] == [1.2, 0.3, 0.5]


def test_a_wrong_result_of_ours_has_no_ratio_and_fails_the_run():
    row = gemm_row(10.0, peer(20.0), peer(None, "S", "refused"))
    assert Results({}, [row]).ours_are_right()
    row.outcomes[0].status = "wrong"
    assert row.speedup() is None
    assert tables.cells(row) == ["gemm", "576x7168", "1", "WRONG", "20.0", "refuses", "-"]
    assert not Results({}, [row]).ours_are_right()


def test_bands_have_geometric_means_and_count_the_rows_without_a_peer():
    rows = [
        gemm_row(10.0, peer(80.0)),
        gemm_row(10.0, peer(5.0), m=16),
        gemm_row(10.0, peer(None, status="absent"), m=24),
        gemm_row(10.0, peer(9.0), m=4096, band="M>512"),
    ]
    assert mean_speedup(rows[:3]) == pytest.approx(2.0)
    assert tables.band_table(rows)[1:] == [
        ["gemm", "M<=32", "2.00", "-", "-", "0.50", "2 of 3"],
        ["gemm", "M>512", "0.90", "-", "-", "0.90", "1 of 1"],
    ]


def test_jumps_are_between_neighbours_and_count_both_ways():
    assert jumps({1: 10.0, 2: 15.0, 3: 15.0, 4: 5.0, 1020: 90.0}) == [(3, 1 / 3), (1, 1.5), (2, 1.0)]


@pytest.fixture
def saved(tmp_path):
    sweep = [Outcome(str(m), "ours", value=time) for m, time in {1024: 20.0, 1025: 30.0, 1028: 24.0}.items()]
    rows = [
        gemm_row(8.0, peer(10.0), peer(None, "S", "refused", "N = 576")),
        gemm_row(8.0, peer(10.0), peer(None, "S", "refused", "N = 2112"), m=16),
        Row("cliffs", "linear", "2112x7168", 1028, "all", sweep),
        Row("memory", "gemm cpu", "7168x16384", 16, "all", [Outcome("MB", "ours", value=42.0)]),
    ]
    results = Results({"gpu": "Some GPU"}, rows)
    results.save(tmp_path / "run.json")
    assert Results.load(tmp_path / "run.json") == results
    return tmp_path / "run.json"


def test_report_from_json(saved, tmp_path):
    assert main(["report", str(saved), "--out", str(tmp_path), "--no-plot"]) == 0
    lines = (tmp_path / "run.md").read_text().splitlines()
    assert "gpu: Some GPU" in lines
    assert "| gemm | 576x7168 | 16 | 8.00 | 10.0 | refuses | 1.25 |" in lines
    assert "- S refuses at gemm 576x7168 M=1 and 1 more: N = 576" in lines
    assert "| linear | 2112x7168 | 1024: 1.50x (20.0 to 30.0) | 1.25 |" in lines
    assert "| gemm cpu | 7168x16384 | 16 | 42.0 |" in lines


def test_report_of_one_suite(saved, tmp_path):
    main(["report", str(saved), "memory", "--out", str(tmp_path), "--no-plot"])
    assert [line for line in (tmp_path / "memory.md").read_text().splitlines() if "##" in line] == [
        "## memory"
    ]


def test_plot_from_json(saved, tmp_path):
    pytest.importorskip("matplotlib")
    main(["report", str(saved), "--out", str(tmp_path)])
    assert (tmp_path / "run.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("argv", "message"),
    [(["gem"], "no suite is named 'gem'"), (["gemm", "--m", "0"], "positive"), (["warm"], "needs a suite")],
)
def test_bad_command_lines(argv, message, capsys):
    with pytest.raises(SystemExit):
        main(argv)
    assert message in capsys.readouterr().err


def test_a_suite_takes_only_the_given_shapes_of_its_own_kind():
    selection = Selection(given_shapes=((64, 256), (4, 64, 256)), other_models=True)
    assert selection.shapes([(1, 2)], [(3, 4)]) == [(64, 256)]
    assert selection.shapes([(1,)], [(3,)]) == [(3,)]
    assert selection.shapes([(1,)]) == [(1,)]


def test_each_entrant_is_judged_alone():
    def entrant(role, result):
        def call(_):
            if isinstance(result, Exception):
                raise result
            return result

        return Entrant("name", role, call, error=float, tolerance=0.01)

    entrants = [
        entrant("peer", peers.NotInstalled("no")),
        entrant("peer", ValueError("no")),
        entrant("ours", ValueError("no")),
        entrant("ours", math.nan),
        entrant("peer", 0.02),
        entrant("ours", 0.001),
    ]
    outcomes = timing.checked_outcomes(Contest(entrants), lambda entrant, _: entrant.call(-1))
    assert [o.status for o in outcomes] == ["absent", "refused", "failed", "wrong", "wrong", "ok"]


def test_rounds_hold_every_entrant_in_changing_order():
    rounds = torch.tensor(list(timing.interleaved(5, 1 + timing.ROUNDS))).view(-1, 5)
    assert len(rounds) >= 10
    assert (rounds.sort().values == torch.arange(5)).all()
    assert len(rounds.unique(dim=0)) > 5


def test_reference_quantizer_on_a_short_last_group():
    x = torch.cat([torch.full((5, 128), 224.0), torch.full((5, 64), -896.0)], dim=1)
    codes, scales = operands.quantize(x)
    assert scales.tolist() == [[0.5, 2.0]] * 5
    assert scales.stride() == (1, 8)
    assert torch.equal(operands.dequantize(codes, scales), x)


def test_reference_reads_packed_scales():
    packed = torch.tensor([[0x817E807F - 2**32]], dtype=torch.int32)
    assert operands.dequantize(torch.ones(1, 512), packed)[0, ::128].tolist() == [1, 2, 0.5, 4]


def test_random_codes_fill_the_range(monkeypatch):
    # On the CPU, older torch draws no bf16 past 3.33 deviations.
    randn = torch.randn
    monkeypatch.setattr(torch, "randn", lambda shape, dtype, device: randn(shape, device=device).to(dtype))
    codes = operands.random_codes(512, 512, device="cpu").float()
    assert codes.abs().max() == 448
    assert codes.std() == pytest.approx(112, rel=0.05)


@pytest.mark.parametrize(("skewed", "least", "most"), [(False, 1, 1.5), (True, 8, 16)])
def test_routing_is_distinct_and_as_even_as_asked(skewed, least, most):
    ids, _ = random_routing(torch.empty(4096, 1), 128, 8, skewed)
    assert (ids.sort().values.diff() > 0).all()
    assert least < ids.flatten().bincount().max() / 256 < most
