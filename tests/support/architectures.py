"""Takes a small model of any of transformers' architectures through every way to FP8."""

import contextlib
import functools
import io
import itertools
import re
from typing import NamedTuple

import pytest
import torch

import fp8blk
from fp8blk._command import main
from support import small_configs
from support.tiny_models import distance, fp8_layers

_LAYER_ERROR = 0.04
"""FP8's own, for one product."""
_LARGEST_LAYER_ERROR = 0.1
_MARGIN = 3
"""Over the error that noise of FP8's size in the weights gives. Models differ a hundredfold in that."""

_TOKENS = torch.arange(20, 36)[None]


class CannotBuild(Exception):
    """transformers alone does not make, save, load and run the model at these sizes."""


class Outcome(NamedTuple):
    """`refusal` is fp8blk's, and `their_refusal` that of transformers' loader."""

    refusal: str | None = None
    share: float = 0.0
    error: float = 0.0
    ran_images: bool = False
    their_refusal: str | None = None


def _images(model):
    """The ways in which vision towers take an image: whole, in tiles, or as a list of patches."""
    vision = getattr(model.config, "vision_config", None)
    if not isinstance(patch := getattr(vision, "patch_size", None), int):
        return
    across, generator = small_configs.PATCHES_ACROSS, torch.Generator().manual_seed(0)
    side, count, frames = across * patch, across**2, getattr(vision, "temporal_patch_size", 1)
    shapes = (
        (1, 3, side, side),
        (1, 1, 3, side, side),
        (count, 3 * frames * patch**2),
        (count, 3, patch, patch),
    )
    sizes = (
        {"image_sizes": torch.tensor([[side, side]])},
        {"image_grid_thw": torch.tensor([[1, across, across]])},
    )
    for shape, more in itertools.product(shapes, ({}, *sizes)):
        yield {"pixel_values": torch.randn(shape, generator=generator), **more}


def _other_inputs(config):
    """For the models that do not run on text alone. None takes an input away."""
    length, across = _TOKENS.shape[1], small_configs.PATCHES_ACROSS
    match config.model_type:
        case "idefics":
            mask = torch.ones(1, length, 1, dtype=torch.int64)
            return {"pixel_values": torch.randn(1, 1, 3, 56, 56), "image_attention_mask": mask}
        case "instructblip":
            return {"pixel_values": torch.randn(1, 3, 56, 56), "qformer_input_ids": _TOKENS}
        case "instructblipvideo":
            return {"pixel_values": torch.randn(1, 1, 3, 56, 56), "qformer_input_ids": _TOKENS}
        case "kosmos-2":
            mask = (torch.arange(config.latent_query_num + length) < config.latent_query_num)[None].long()
            ids = torch.randint(20, 36, mask.shape)
            pixels = torch.randn(1, 3, 56, 56)
            return {"input_ids": ids, "pixel_values": pixels, "image_embeds_position_mask": mask}
        case "pix2struct":
            patches = torch.cat([torch.ones(1, across, 2), torch.randn(1, across, 768)], 2)
            return {"input_ids": None, "flattened_patches": patches}
        case "pp_formulanet" | "vision-encoder-decoder":
            return {"input_ids": None, "pixel_values": torch.randn(1, 3, 64, 64)}
        case "udop":
            return {"bbox": torch.rand(1, length, 4)}
        case "voxtral_realtime":
            return {"input_features": torch.randn(1, 128, config.audio_length_per_tok * length)}
    return {}


def _logits(model, **image):
    torch.manual_seed(0)
    inputs = {"input_ids": _TOKENS, "decoder_input_ids": _TOKENS if model.config.is_encoder_decoder else None}
    inputs |= _other_inputs(model.config) | image
    logits = model(use_cache=False, **{key: x for key, x in inputs.items() if x is not None}).logits
    return torch.where(logits < -1e4, 0, logits)  # some models rule tokens out


def _image_features(model, **image):
    owner = model.base_model if hasattr(model.base_model, "get_image_features") else model
    features = owner.get_image_features(**image)
    return torch.cat([part.flatten() for part in getattr(features, "pooler_output", features)])


def _calls(model):
    """Functions of a model that run its text and, where one of our images fits, its vision tower."""
    with_images = [
        functools.partial(call, **image) for call in (_image_features, _logits) for image in _images(model)
    ]

    def works(call):
        with contextlib.suppress(Exception):
            return call(model) is not None

    if works(_logits):
        return [_logits, *itertools.islice(filter(works, with_images[: len(with_images) // 2]), 1)]
    return [next(filter(works, with_images[len(with_images) // 2 :]), _logits)]


def _results(model, calls):
    return [call(model) for call in calls]


def _in_short(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"


def _error(results, expected):
    return max(distance(*pair) for pair in zip(results, expected, strict=True))


def _quantize(source, destination):
    """Gives the command's warnings."""
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()) as errors:
        status = main(["quantize", str(source), str(destination)])
    assert status == 0, errors.getvalue().splitlines()[-1]
    return errors.getvalue()


def _with_noise(model):
    for name, parameter in model.named_parameters():
        if parameter.dim() > 1 and "embed" not in name:
            parameter.mul_(1 + _LAYER_ERROR * torch.randn_like(parameter))
    return model


def _assert_each_layer_is_close(model, original, calls):
    def compare(name, layer, args, kwargs, result):
        expected = original.get_submodule(name)(*args, **kwargs)
        error = distance(result, expected) if expected.any() else 0
        assert error < _LARGEST_LAYER_ERROR, f"{name} is off by {error:.2f}"

    with contextlib.ExitStack() as hooks:
        for name, layer in fp8_layers(model).items():
            hooks.enter_context(
                layer.register_forward_hook(functools.partial(compare, name), with_kwargs=True)
            )
        _results(model, calls)


def _assert_same_model(way, other, model, calls, expected):
    unlike = sorted(fp8_layers(other).keys() ^ fp8_layers(model).keys())
    assert not unlike, f"{way} chooses other layers: {unlike}"
    difference = _error(_results(other, calls), expected)
    # Far below one code's step. An fp32 convolution rounds by the alignment of its weight in memory.
    assert difference < 1e-6, f"{way} differs from convert by {difference:.2g}"


@torch.no_grad()
def check(model_type, size, folder):
    """Raises CannotBuild, or an error if fp8blk gets the model wrong."""
    try:
        built = small_configs.build(model_type, size)
        built.save_pretrained(folder / "float")
        load = functools.partial(type(built).from_pretrained, folder / "float")
        original, report = load(output_loading_info=True)
        calls = _calls(original)
        exact = _results(original, calls)
        assert not report["missing_keys"], "it does not load what it saves"
        assert all(result.isfinite().all() and result.any() for result in exact), "its logits are not finite"
        assert _error(_results(load(), calls), exact) == 0, "its logits change from one load to the next"
    except Exception as error:
        raise CannotBuild(_in_short(error)) from error

    largest_error = _MARGIN * _error(_results(_with_noise(load()), calls), exact)
    model = fp8blk.convert(load())
    if not fp8_layers(model):
        with pytest.raises(ValueError, match=type(model).__name__) as refusal:
            fp8blk.from_pretrained(folder / "float")
        return Outcome(refusal=str(refusal.value).replace(str(folder), ""))
    model.save_pretrained(folder / "saved")
    warnings = _quantize(folder / "float", folder / "command")
    share = sum(p.numel() for p in model.parameters() if p.element_size() == 1) / original.num_parameters()
    converted = _results(model, calls)
    error = _error(converted, exact)
    assert error < largest_error, f"convert is off by {error:.3f}, and noise by {largest_error / _MARGIN:.3f}"
    _assert_each_layer_is_close(model, original, calls)
    for way in ("float", "command", "saved"):
        _assert_same_model(way, fp8blk.from_pretrained(folder / way), model, calls, converted)

    updated = fp8blk.convert(_with_noise(load()))
    fp8blk.update_weights(updated, load().state_dict())
    _assert_same_model("update_weights", updated, model, calls, converted)
    assert _error(_results(model.dequantize(), calls), exact) < largest_error, "dequantize is off"

    their_refusal = None
    for way in ("command", "saved"):
        try:
            with contextlib.redirect_stderr(io.StringIO()):  # compressed-tensors' progress bars
                theirs = _results(type(built).from_pretrained(folder / way), calls)
        except Exception as refusal:
            if not re.search("transformers[^,]* refuses", warnings):
                raise
            their_refusal = _in_short(refusal)
            continue
        difference = _error(theirs, exact)
        assert difference < largest_error, f"transformers misreads {way} by {difference:.2f}"
    ran_images = calls != [_logits] or "pixel_values" in _other_inputs(model.config)
    return Outcome(None, share, error, ran_images, their_refusal)
