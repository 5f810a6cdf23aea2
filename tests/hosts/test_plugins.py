"""What the plugins do without a host. real_vllm.py and real_sglang.py test them in the real ones."""

import importlib.metadata
import inspect
import json

import pytest
import torch

from fp8blk.hosts import _cut_blocks, _hooks, _plugins, _prepared, _terms
from support import oracle
from support.checkpoint_weights import MX, stored, values
from support.processes import start
from support.tiny_models import assert_same_tensors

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
    assert _plugins.is_on() is is_on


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
    assert bool(ask()) == bool(_terms.why_not_unasked(torch.device("cuda", 0)))
    monkeypatch.setattr(_terms, "why_not_unasked", lambda device: "it was not built")
    assert "FP8BLK_BACKEND" in ask()
    assert "fp8blk leaves cuda:0 to the host's kernels" in caplog.text


def test_blocks_that_the_gpu_kernels_lack_are_left_to_the_host():
    assert not _terms.why_not_block((128, 128)) and not _terms.why_not_block((1, 32))
    assert "16 x 16" in _terms.why_not_block((16, 16)) and _terms.why_not_block((1, -1))


def test_what_a_host_lacks_is_named():
    fitting = {
        "json:dumps": "obj",
        "json": "loads JSONDecoder",
        "json:JSONDecoder": "decode strict",  # only its constructor sets the second
    }
    assert _hooks.misfits(fitting) == []
    assert _hooks.misfits(
        {"json:dump": "obj", "json:JSONDecoder": "lenient", "json:gone": "", "no.such:x": ""}
    ) == [
        f"json:dump takes ({', '.join(inspect.signature(json.dump).parameters)}), not (obj)",
        "json:JSONDecoder has no lenient",
        "json:gone is missing",
        "no.such:x is missing",
    ]


@pytest.mark.parametrize(
    ("own", "whole", "smaller"),
    [
        ((256, [384, 384]), (256, 768), None),
        ((256, [1536, 576]), (256, 2112), None),  # only the end of the whole weight is ragged
        ((200, [72]), (200, 72), None),
        ((256, [192, 192]), (256, 768), [64, 128]),
        ((576, [576, 192, 192]), (576, 960), [64, 128]),
        ((160, [256]), (1280, 256), [128, 32]),
        ((48, [256]), (384, 256), None),  # the kernels have no groups of 16
    ],
)
def test_shards_get_the_largest_blocks_that_they_do_not_cut(own, whole, smaller):
    assert _cut_blocks.smaller_blocks((128, 128), *own, *whole) == smaller


def loaded(layer, weight):
    for parameter, tensor in zip(layer.parameters(), weight, strict=True):
        parameter.weight_loader(parameter, tensor)
    return _prepared.prepare(layer, ["weight"], MX, lambda: True)


def host_layer(device="cpu"):
    layer = torch.nn.Module()
    for name, tensor in zip(("weight", "weight_scale"), stored(200, 320, MX, torch.uint8), strict=True):
        setattr(layer, name, torch.nn.Parameter(tensor.to(device), requires_grad=False))
        getattr(layer, name).weight_loader = torch.Tensor.copy_
    return layer


def test_a_prepared_layer_is_right_in_both_block_sizes_and_gives_the_loaded_bytes(device):
    layer, addresses = host_layer(device), set()
    for how in ("loaders", "loaders", "state_dict", "state_dict without the scales"):
        codes, scales = stored(200, 320, MX, torch.uint8)
        codes.view(torch.uint8)[:, 0] = 1  # the least code, which a shift loses
        if how == "loaders":
            prepared = loaded(layer, (codes, scales))
        elif how == "state_dict":
            layer.load_state_dict({"weight": codes, "weight_scale": scales})
        else:
            scales = layer.state_dict()["weight_scale"]
            layer.load_state_dict({"weight": codes}, strict=False)
        wide = values(layer.weight, *prepared.scales(), (128, 128))
        assert torch.equal(wide, values(layer.weight, layer.weight_scale, MX))
        assert 0 < oracle.relative_error(wide.cpu(), values(codes, scales, MX)) < 1e-4
        assert_same_tensors(layer.state_dict(), {"weight": codes, "weight_scale": scales})
        addresses.add(prepared.scales()[0].data_ptr())
    assert len(addresses) == 1


def test_a_reloaded_weight_that_wide_blocks_would_spoil_is_refused():
    layer = host_layer()
    [wide_scales] = loaded(layer, stored(200, 320, MX, torch.uint8)).scales()
    codes, scales = stored(200, 320, MX, torch.uint8)
    scales[0] -= 30
    with pytest.raises(ValueError, match="would lose precision.*FP8BLK_PREPARE=0"):
        loaded(layer, (codes, scales))
    assert wide_scales.isnan().all()  # which a CUDA graph would read
