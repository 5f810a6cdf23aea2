"""The `fp8blk` command."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import weakref

import pytest
import torch
from tokenizers import Tokenizer, models
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

import fp8blk
from fp8blk import _library
from fp8blk._command import main
from fp8blk._models.checkpoints import streaming
from fp8blk._models.checkpoints.architecture import weight_shapes
from fp8blk._models.checkpoints.files import Tensors
from support.oracle import assert_same_bits
from support.tiny_models import (
    KINDS,
    assert_same_tensors,
    logits,
    make_model,
    read_config,
    read_tensors,
    write_checkpoint,
)


def run(*words):
    return main([str(word) for word in words])


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("source")
    make_model("ragged").save_pretrained(folder, max_shard_size="1MB")
    PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.WordLevel({"a": 0, "b": 1}))).save_pretrained(
        folder
    )
    (folder / "pytorch_model.bin").write_text("the same weights again")
    return folder


@pytest.mark.parametrize(("kind", "per_expert"), [*((kind, True) for kind in KINDS), ("ragged_moe", False)])
def test_quantize_writes_what_convert_makes(tmp_path, kind, per_expert):
    make_model(kind).save_pretrained(tmp_path / "bf16", save_original_format=per_expert)
    assert run("quantize", tmp_path / "bf16", tmp_path / "fp8") == 0
    converted = fp8blk.convert(AutoModelForCausalLM.from_pretrained(tmp_path / "bf16"))
    assert_same_bits(logits(fp8blk.from_pretrained(tmp_path / "fp8")), logits(converted))
    if per_expert:
        converted.save_pretrained(tmp_path / "saved")
        assert (config := read_config(tmp_path / "fp8")) == read_config(tmp_path / "saved")
        on_load = config["quantization_config"].get("quantized_on_load", {}).get("weights", ())
        originals = {name: read_tensors(tmp_path / "bf16")[name] for name in on_load}
        assert_same_tensors(read_tensors(tmp_path / "fp8"), read_tensors(tmp_path / "saved") | originals)


def test_quantize_writes_an_ordinary_folder_and_reports(source, tmp_path, capsys):
    assert run("quantize", source, tmp_path, "--block-size", "32", "--max-shard-size", "0.4MB") == 0
    output, progress = capsys.readouterr()
    shards = [f"model-0000{number}-of-00002.safetensors" for number in (1, 2)]
    others = ["config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"]
    assert {path.name for path in tmp_path.iterdir()} == {*shards, *others, "model.safetensors.index.json"}
    assert len({path.stat().st_mode for path in tmp_path.iterdir()}) == 1
    assert AutoTokenizer.from_pretrained(tmp_path).convert_tokens_to_ids("b") == 1
    assert read_config(tmp_path)["quantization_config"] == {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": [32, 32],
        "modules_to_not_convert": ["lm_head"],
    }
    assert "100%" in progress and "Quantized 14 of 20 tensors" in output and "1.2 MB -> 0.6 MB" in output
    assert "in blocks of 32x32" in output and "refuses" not in progress


def test_quantize_says_first_who_would_refuse_the_folder(source, tmp_path, capsys):
    assert run("quantize", source, tmp_path, "--block-size", "128x128") == 0
    before = capsys.readouterr().err.partition("Quantizing")[0]
    assert "warning: with --block-size=128x128, vLLM refuses it, as it merges model.layers.0." in before


def test_quantize_copies_or_names_every_other_file(source, tmp_path, capsys):
    folder = shutil.copytree(source, tmp_path / "source")
    (folder / "1_Pooling").mkdir()
    copied = ["1_Pooling/config.json", "adapter_model.safetensors", "notes.txt"]
    for name in (*copied, ".env"):
        (folder / name).write_text(name)
    (folder / "notes.txt").chmod(0o600)
    (folder / "vocab.json").symlink_to("nowhere")
    assert run("quantize", folder, folder / "fp8") == 0
    assert [(folder / "fp8" / name).read_text() for name in copied] == copied
    assert (folder / "fp8/notes.txt").stat().st_mode & 0o777 == 0o600
    warnings = capsys.readouterr().err
    for name in (".env", "vocab.json", "pytorch_model.bin"):
        assert name in warnings and not os.path.lexists(folder / "fp8" / name)


def test_quantize_names_what_a_killed_run_left(source, tmp_path, capsys):
    (tmp_path / "fp8.incomplete-1234").mkdir()
    assert run("quantize", source, tmp_path) == 1
    assert f"Remove {tmp_path}/fp8.incomplete-1234" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("typed", "block_size", "scale_format"),
    [("1x32", (1, 32), "ue8m0"), ("Per-Channel", (1, -1), "fp32"), ("32", (32, 32), "pow2")],
)
def test_quantize_takes_a_recipe_and_a_device(source, tmp_path, device, typed, block_size, scale_format):
    options = (
        "--block-size",
        typed,
        "--scale-format",
        scale_format,
        "--skip",
        "layers.0",
        "--device",
        device,
    )
    assert run("quantize", source, tmp_path / "new/folder", *options) == 0
    expected = fp8blk.convert(
        make_model("ragged"), block_size=block_size, scale_format=scale_format, skip="layers.0"
    )
    assert_same_tensors(fp8blk.from_pretrained(tmp_path / "new/folder").state_dict(), expected.state_dict())


def test_quantize_holds_one_shard_and_one_tensor(source, tmp_path, monkeypatch):
    seen, held, read, add = [], [], Tensors.read, streaming._Shards.add

    def watched_read(self, name):
        held.append(sum(tensor.nbytes for reference in seen if (tensor := reference()) is not None))
        tensor = read(self, name)
        seen.extend([weakref.ref(tensor)] * name.endswith("_proj.weight"))
        return tensor

    def watched_add(self, tensors):
        seen.extend(map(weakref.ref, tensors.values()))
        add(self, tensors)

    monkeypatch.setattr(Tensors, "read", watched_read)
    monkeypatch.setattr(streaming._Shards, "add", watched_add)
    assert run("quantize", source, tmp_path, "--max-shard-size", "100KB") == 0
    assert 60_000 < max(held) <= 100_000


def test_quantize_overwrites_nothing(source, tmp_path, capsys):
    (tmp_path / "notes.txt").write_text("mine")
    (tmp_path / "link").symlink_to(source)
    before = {path: path.read_bytes() for path in (*source.iterdir(), tmp_path / "notes.txt")}
    for destination in (source, tmp_path, tmp_path / "notes.txt", tmp_path / "link"):
        assert run("quantize", source, destination) == 1
        assert "is not an empty folder" in capsys.readouterr().err
    assert {path: path.read_bytes() for path in (*source.iterdir(), tmp_path / "notes.txt")} == before


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
@pytest.mark.parametrize("destination", [".", "fp8"])
def test_an_interrupted_run_leaves_nothing(source, tmp_path, monkeypatch, capsys, stop, destination):
    save_file, at_the_time = streaming.save_file, []

    def save_and_stop(*arguments, **keywords):
        save_file(*arguments, **keywords)
        at_the_time.extend(path.name for path in tmp_path.rglob("*") if path.is_file())
        signal.raise_signal(stop)

    monkeypatch.setattr(streaming, "save_file", save_and_stop)
    # A background job ignores some of them.
    outer = signal.signal(stop, signal.default_int_handler if stop == signal.SIGINT else signal.SIG_DFL)
    try:
        assert run("quantize", source, tmp_path / destination, "--max-shard-size", "100KB") == 130
    finally:
        signal.signal(stop, outer)
    assert at_the_time == ["part-0"]  # all that a killed process would leave
    assert not list(tmp_path.iterdir()) and "interrupted" in capsys.readouterr().err


@pytest.mark.parametrize(("value", "complaint"), [(torch.nan, "holds NaN"), (-torch.inf, "holds Inf")])
def test_quantize_names_a_weight_that_is_not_finite(source, tmp_path, capsys, value, complaint):
    tensors, name = read_tensors(source), "model.layers.1.mlp.up_proj.weight"
    tensors[name][7, 9] = value
    bad = write_checkpoint(tmp_path / "bad", read_config(source), tensors)
    assert run("quantize", bad, tmp_path / "fp8") == 1
    assert f"fp8blk quantize: error: {bad}/model.safetensors: {name} {complaint}" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [bad]


def test_quantize_refuses_what_is_quantized(source, tmp_path, capsys):
    assert run("quantize", source, tmp_path / "once") == 0
    assert run("quantize", tmp_path / "once", tmp_path / "twice") == 1
    assert "_proj.weight is FP8 already" in capsys.readouterr().err
    config = read_config(source) | {"quantization_config": {"quant_method": "awq"}}
    assert run("quantize", write_checkpoint(tmp_path / "awq", config, {}), tmp_path / "twice") == 1
    assert 'config.json: quantization_config.quant_method is "awq"' in capsys.readouterr().err


@pytest.mark.slow
def test_python_m_gives_one_line_and_no_traceback(source, tmp_path):
    file = write_checkpoint(tmp_path / "cut", read_config(source), read_tensors(source)) / "model.safetensors"
    os.truncate(file, file.stat().st_size - 1)
    command = [sys.executable, "-m", "fp8blk", "quantize", file.parent, tmp_path / "fp8"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert re.search(f"error: {file}: it is truncated .* within model.norm.weight", result.stderr)


@pytest.mark.parametrize("words", [[], ["quantize"], ["info"], ["check"], ["bench"]])
def test_help(words, capsys):
    with pytest.raises(SystemExit, match="0"):
        run(*words, "--help")
    assert ("example" if words else "quantize") in capsys.readouterr().out


@pytest.mark.parametrize(
    "words", ["info 16x4096", "info 1x2x-3", "bench 0x5", "quantize a b --max-shard-size lots"]
)
def test_a_mistyped_size(words, capsys):
    with pytest.raises(SystemExit, match="2"):
        run(*words.split())
    assert f"got '{words.split()[-1]}'" in capsys.readouterr().err


def test_info_without_the_library(capsys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(_library, "IS_BUILT", False)
    assert run("info", "16x576x7168") == 0
    output = capsys.readouterr().out
    assert all(fact in output for fact in (fp8blk.__version__, torch.__version__, "GPU", "M=16 N=576 K=7168"))
    assert "this build has no CUDA kernels" in output


def test_info_lists_the_backends_with_their_reasons(capsys):
    assert run("info", "16x100x100", "--backend", "FlashInfer") == 0
    output = capsys.readouterr().out
    listed = dict(re.findall(r"^  (\w+) +((?:not )?available: \S.*)$", output, re.MULTILINE))
    assert list(listed) == [
        "native",
        "cutlass",
        "triton",
        "weight_only",
        "deep_gemm",
        "flashinfer",
        "reference",
    ]
    assert listed["reference"] == "available: gemm, bmm, linear, grouped_gemm, masked_gemm, moe"
    assert re.search("gemm +none: backend is 'flashinfer', which (is not available|cannot do)", output)
    assert run("info", "--backend", "cublas") == 1
    assert "backend is 'cublas', expected one of" in capsys.readouterr().err


@pytest.mark.skipif(not _library.IS_BUILT, reason="needs a build with nvcc")
def test_info_names_the_kernel_of_each_shape(device, capsys):
    def kernels(*words):
        assert run("info", *words) == 0
        return re.findall(r"^    (?:gemm|linear) +(\S.*)$", capsys.readouterr().out, re.MULTILINE)

    decode, _, prefill, _ = kernels("1x4096x7168", "4096x4096x7168")
    assert decode != prefill
    both_are_cutlass = torch.cuda.is_available() and torch.cuda.get_device_capability() == (10, 0)
    assert (prefill == kernels("4096x4096x7168", "--backend", "cutlass")[0]) == both_are_cutlass


def test_the_shapes_of_a_model(tmp_path):
    make_model("ragged_moe").config.save_pretrained(tmp_path)
    assert weight_shapes(tmp_path / "config.json") == [
        (256, 192),
        (128, 192),
        (192, 256),
        (192, 192),
        (192, 96),
    ]


def test_bench_says_what_it_lacks(capsys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert run("bench") == run("bench", "256x256") == 1
    assert re.search("nothing to time.*sees no CUDA GPU", capsys.readouterr().err, re.DOTALL)


def test_bench_gives_a_table_json_and_a_plot(device, source, tmp_path, capsys, monkeypatch):
    from fp8blk._command.bench import dense, operands, peers, timing

    pytest.importorskip("matplotlib")
    monkeypatch.setattr(peers, "GEMMS", {"L": peers.GEMMS["L"]})  # the others compile for a minute
    monkeypatch.setattr(peers, "LINEARS", {})
    monkeypatch.setattr(operands, "ROTATION_BYTES", 1)
    monkeypatch.setattr(dense, "rotating_weights", operands.rotating_weights.__wrapped__)
    if device == "cpu":  # everything but the clock

        def check_only(contest):
            return timing.checked_outcomes(contest, lambda entrant, _: entrant.call(-1))

        monkeypatch.setattr("fp8blk._command.bench._require_kernels", lambda: None)
        monkeypatch.setattr(operands, "DEVICE", "cpu")
        monkeypatch.setattr(dense, "race", check_only)
    files = ("--json", tmp_path / "out.json", "--plot", tmp_path / "out.png")
    assert run("bench", "8x256x512", "--model", source, "--m", "4", *files) == 0
    rows = json.loads((tmp_path / "out.json").read_text())["rows"]
    shapes = [("256x512", 8), ("192x192", 4), ("96x192", 4), ("320x192", 4), ("192x320", 4)]
    assert [(row["op"], row["shape"], row["m"]) for row in rows] == [
        (op, *s) for op in ("linear", "gemm") for s in shapes
    ]
    assert all((row["outcomes"][0]["value"] is not None) == (device == "cuda") for row in rows)
    assert re.search(r"op +shape +M +fp8blk +bf16 +/bf16\nlinear 256x512 8 ", capsys.readouterr().out)
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_a_reader_that_stops_early_is_no_error():
    command = [sys.executable, "-m", "fp8blk", "info"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert b"pipe" not in process.stderr.read().lower()
    assert process.returncode == 141
