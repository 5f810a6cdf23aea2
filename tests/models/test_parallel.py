"""`fp8blk.parallel` on real process groups, against one process; its refusals; and the torchrun example."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import parallelize_module
from torch.testing._internal.distributed.fake_pg import FakeStore

from fp8blk.nn import Experts, Linear
from fp8blk.parallel import ColwiseParallel, ExpertParallel, RowwiseParallel
from support import parallel_cases
from support.processes import run_ranks

EXAMPLE = Path(__file__).parents[2] / "examples" / "parallel.py"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "device_type", "world_size"),
    [
        ("gloo", "cpu", 2),
        ("gloo", "cpu", 4),
        pytest.param("gloo", "cuda", 2, marks=pytest.mark.gpu),  # two ranks can share a GPU
        pytest.param("nccl", "cuda", 1, marks=pytest.mark.gpu),
        pytest.param("nccl", "cuda", 2, marks=pytest.mark.gpu),
    ],
)
def test_ranks_match_one_process(tmp_path, backend, device_type, world_size):
    if backend == "nccl" and torch.cuda.device_count() < world_size:
        pytest.skip(f"NCCL needs {world_size} GPUs")
    statuses = run_ranks(world_size, parallel_cases.__file__, backend, device_type, tmp_path, world_size)
    reports = [json.loads(path.read_text()) for path in sorted(tmp_path.glob("*.json"))]
    if failures := [failure for report in reports for failure in report.values() if failure]:
        pytest.fail("\n".join(failures), pytrace=False)
    assert statuses == [0] * world_size
    assert [list(report) for report in reports] == [
        parallel_cases.cases_for(backend, device_type)
    ] * world_size


def test_a_rank_fails_by_its_checks_and_not_by_its_shutdown(tmp_path):
    script = tmp_path / "rank.py"
    script.write_text(
        "import atexit, os, sys\nassert sys.argv[1:] == ['word', '0']\natexit.register(os.abort)\n"
    )
    assert run_ranks(2, script, "word") == [0, 1]


@pytest.mark.slow
def test_the_example_runs_under_torchrun():
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    result = subprocess.run([*torchrun, "--nproc-per-node=2", EXAMPLE], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "weights: 6.0 MB a rank, of 11.9 MB" in result.stdout
    assert float(re.search(r"difference from one process: (.*)%", result.stdout)[1]) < 1


@pytest.fixture
def mesh_of():
    """Meshes whose other ranks do not exist, for what is refused before any result is needed."""

    def make(*shape, device="cpu"):
        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=torch.Size(shape).numel())
        return init_device_mesh(device, shape)

    yield make
    dist.destroy_process_group()


def model_with(layer):
    mlp = torch.nn.ModuleDict({"proj": layer})
    return torch.nn.ModuleDict({"layers": torch.nn.ModuleList([torch.nn.ModuleDict({"mlp": mlp})])})


@pytest.mark.parametrize(
    ("layer", "style", "world_size", "words"),
    [
        (Linear(384, 576), ColwiseParallel(), 5, "576 output features; .* 1, 2, 3, 4, 6, 8, 9, 12 or 16$"),
        (Linear(200, 128), RowwiseParallel(), 3, "200 input features; .* 1, 2, 4, 5, 8 or 10$"),
        (Experts(6, 128, 128), ExpertParallel(), 4, "6 experts; use a world size of 1, 2, 3 or 6$"),
        (Linear(128, 12), ColwiseParallel(parts=2), 4, r"6 \+ 6 output features; .* 1, 2, 3 or 6$"),
        (
            Linear(128, 1280),
            ColwiseParallel(parts=(896, 128, 256), head_dim=64),
            4,
            r"14 \+ 2 \+ 4 heads; .* 1 or 2$",
        ),
        (Linear(128, 512), ColwiseParallel(parts=(256, 128)), 2, r"512 output features, .* not parts=\(256"),
        (Linear(128, 512), ColwiseParallel(parts=3), 2, "512 output features, which are not parts=3"),
        (Linear(128, 512), ColwiseParallel(head_dim=96), 2, "not whole heads of head_dim=96"),
        (torch.nn.Linear(8, 8), ColwiseParallel(parts=2), 2, "call fp8blk.convert first"),
        (Linear(8, 8), ExpertParallel(), 2, "is not a fp8blk.nn.Experts"),
    ],
)
def test_a_refusal_names_the_layer_and_the_sizes_that_work(mesh_of, layer, style, world_size, words):
    before = repr(layer)
    with pytest.raises(ValueError, match=words) as refusal:
        parallelize_module(model_with(layer), mesh_of(world_size), {"layers.*.mlp.proj": style})
    assert f"fp8blk.parallel.{type(style).__name__}: layers.0.mlp.proj, {before}" in str(refusal.value)
    assert repr(layer) == before


@pytest.mark.gpu
def test_a_gpu_refuses_groups_that_its_kernels_lack(mesh_of):
    with pytest.raises(ValueError, match="multiples of 32; use a world size of 1, 2, 3 or 6$"):
        parallelize_module(Linear(192, 128), mesh_of(4, device="cuda"), RowwiseParallel())


def test_a_layer_is_split_once(mesh_of):
    mesh = mesh_of(2)
    layer = parallelize_module(Linear(256, 256), mesh, RowwiseParallel())
    with pytest.raises(ValueError, match="the layer, Linear.* is split already"):
        parallelize_module(layer, mesh, ColwiseParallel())


def test_one_dimension_of_a_mesh_is_needed(mesh_of):
    with pytest.raises(ValueError, match="a mesh of one dimension, not 2"):
        parallelize_module(Linear(256, 256), mesh_of(2, 2), RowwiseParallel())


def test_bad_arguments():
    for arguments in ({"parts": 0}, {"parts": ()}, {"parts": (128, -1)}, {"head_dim": 0}):
        with pytest.raises(ValueError, match="expected counts >= 1"):
            ColwiseParallel(**arguments)
    with pytest.raises(ValueError, match="leave out output_layouts"):
        ColwiseParallel(parts=2, output_layouts=Replicate())
