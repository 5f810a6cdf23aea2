"""What the plugins do without a host. real_vllm.py and real_sglang.py test them in the real ones."""

import importlib.metadata

import pytest
import torch

from fp8blk.hosts import _plugins, _terms
from support.processes import start

HOSTS = {"vllm.general_plugins": _plugins.vllm, "sglang.srt.plugins": _plugins.sglang}


@pytest.mark.parametrize("group", HOSTS)
def test_entry_points(group):
    if not list(importlib.metadata.distributions(name="fp8blk")):
        pytest.skip("fp8blk is on the path, but not installed")
    assert importlib.metadata.entry_points(group=group)["fp8blk"].load() is HOSTS[group]


@pytest.mark.parametrize(
    ("value", "is_on"),
    [(value, True) for value in ("1", "true", "True", " ON ", "yes\r")]
    + [(value, False) for value in ("0", "", "False", "OFF", "no")],
)
def test_the_switch_in_any_spelling(monkeypatch, value, is_on):
    monkeypatch.setenv("FP8BLK_ENABLE", value)
    assert _plugins._is_on() is is_on


@pytest.mark.parametrize("plugin", HOSTS.values())
def test_an_unknown_value_is_not_taken_for_off(monkeypatch, plugin):
    monkeypatch.setenv("FP8BLK_ENABLE", "enabled")
    with pytest.raises(ValueError, match="FP8BLK_ENABLE is 'enabled', expected 1, true, yes or on"):
        plugin()


@pytest.mark.slow
def test_while_off_they_import_nothing_say_nothing_and_start_no_cuda():
    program = (
        "import os, sys, torch, fp8blk\n"
        "del os.environ['FP8BLK_ENABLE']\n"
        "before = set(sys.modules)\n"
        "from fp8blk.hosts import _plugins\n"
        "_plugins.vllm(), _plugins.sglang()\n"
        "print(sorted(set(sys.modules) - before), torch.cuda.is_initialized())"
    )
    assert start(program, "", words=[]).strip() == "['fp8blk.hosts', 'fp8blk.hosts._plugins'] False"


@pytest.mark.gpu
def test_they_take_a_gpu_that_has_native_kernels_and_else_say_why_not(monkeypatch, caplog):
    ask = _terms.why_not_here.__wrapped__
    monkeypatch.setattr(_terms._config, "DEFAULT", 0)
    assert bool(ask()) == bool(_terms.why_unavailable("native", torch.device("cuda", 0)))
    monkeypatch.setattr(_terms, "why_unavailable", lambda backend, device: "it was not built")
    assert "FP8BLK_BACKEND" in ask()
    assert "fp8blk leaves cuda:0 to the host's kernels" in caplog.text


def test_blocks_that_the_gpu_kernels_lack_are_left_to_the_host():
    assert not _terms.why_not_block((128, 128)) and not _terms.why_not_block((1, 32))
    assert "16 x 16" in _terms.why_not_block((16, 16)) and _terms.why_not_block((1, -1))
