"""What quantizing has cost a language model on a text, and which layers have cost the most."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..nn._layer import QuantizedLayer
from . import layer_choice

_LEAST_PROBES = 8
"""Backward passes over the whole text. Each gives one draw of every layer's estimate."""


@dataclass(frozen=True)
class Comparison:
    """Divergences are KL(source || FP8), in nats a token.

    Attributes:
        top1_agreement: the share of tokens for which both models rank the same next token first.
        layers: an estimate of the divergence that each FP8 layer would cause alone, the largest first.
        skip: the first of those layers, as patterns.
        kl_divergence_with_skip: as measured with them, and the layers that go with them, unquantized.
    """

    tokens: int
    source_perplexity: float
    fp8_perplexity: float
    kl_divergence: float
    top1_agreement: float
    layers: dict[str, float]
    skip: list[str]
    kl_divergence_with_skip: float


def _log_probabilities(model: Any, window: Tensor) -> Tensor:
    """`[T - 1, vocabulary]`: of the token after each but the last."""
    logits: Tensor = model(input_ids=window[None], use_cache=False).logits[0, :-1]
    return logits.float().log_softmax(-1)


def _divergence(source: Tensor, other: Tensor) -> float:
    return float(torch.where(source.isfinite(), source.exp() * (source - other), 0).sum(1).double().sum())


@contextlib.contextmanager
def _hooked(model: nn.Module, hook: Callable[..., Tensor], names: Sequence[str]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for name in names:
            module = model.get_submodule(name)
            stack.enter_context(module.register_forward_hook(functools.partial(hook, name), with_kwargs=True))
        yield


def _layer_divergences(
    source: Any, layers: Mapping[str, nn.Module], windows: Sequence[Tensor]
) -> dict[str, float]:
    """Each layer's divergence, summed over the text. A few backward passes give those of all layers.

    A small error e in a layer's output adds half of E[(g . e)^2] to the divergence, where g is the gradient
    of the log-probability of a token drawn from the model. Each row's error is added to the unquantized
    layer's output with a factor of zero, so that the factor's gradient is g . e.
    """
    factors: list[tuple[str, Tensor]] = []

    def add_error(name: str, _: nn.Module, args: Any, kwargs: Any, exact: Tensor) -> Tensor:
        with torch.no_grad():
            error = layers[name](*args, **kwargs) - exact
        factors.append((name, torch.zeros_like(error[..., :1], requires_grad=True)))
        return exact + factors[-1][1] * error

    sums = dict.fromkeys(layers, 0.0)
    probes = math.ceil(_LEAST_PROBES / len(windows))
    generator = torch.Generator(windows[0].device).manual_seed(0)
    with _hooked(source, add_error, list(layers)), torch.enable_grad():
        for window in windows:
            factors.clear()
            log_probabilities = _log_probabilities(source, window)
            drawn = torch.multinomial(log_probabilities.detach().exp(), probes, True, generator=generator)
            for total in log_probabilities.gather(1, drawn).sum(0) if factors else ():
                inputs = [factor for _, factor in factors]
                gradients = torch.autograd.grad(total, inputs, retain_graph=True, materialize_grads=True)
                for (name, _), gradient in zip(factors, gradients, strict=True):
                    sums[name] += float(gradient.float().square().sum()) / (2 * probes)
    return sums


def _left_with(source: Any, skip: Sequence[str], block_size: tuple[int, int]) -> set[str]:
    """These layers, and those that servers merge with them."""
    without, with_skip = (set(layer_choice.choose(source, None, own, block_size).names) for own in ((), skip))
    return {*skip, *(without - with_skip)}


@torch.no_grad()
def compare(source: Any, quantized: Any, windows: Sequence[Tensor], worst: int) -> Comparison:
    """`windows` are runs of two or more token ids, on the models' device. `worst` layers go into `skip`."""
    source.requires_grad_(False)
    layers = {name: layer for name, layer in quantized.named_modules() if isinstance(layer, QuantizedLayer)}
    tokens = sum(len(window) - 1 for window in windows)
    divergences = _layer_divergences(source, layers, windows)
    ranked = sorted(divergences, key=divergences.__getitem__, reverse=True)
    skip = [name for name in ranked[:worst] if divergences[name] > 0]
    restored = _left_with(source, skip, layers[ranked[0]].block_size) & layers.keys()

    def unquantized(name: str, _: nn.Module, args: Any, kwargs: Any, __: Tensor) -> Any:
        return source.get_submodule(name)(*args, **kwargs)

    source_loss = fp8_loss = divergence = divergence_with_skip = agreed = 0.0
    for window in windows:
        exact, rounded = _log_probabilities(source, window), _log_probabilities(quantized, window)
        source_loss -= float(exact.gather(1, window[1:, None]).double().sum())
        fp8_loss -= float(rounded.gather(1, window[1:, None]).double().sum())
        divergence += _divergence(exact, rounded)
        agreed += int((exact.argmax(1) == rounded.argmax(1)).sum())
        with _hooked(quantized, unquantized, list(restored)):
            divergence_with_skip += _divergence(exact, _log_probabilities(quantized, window))
    if not math.isfinite(source_loss + fp8_loss):
        raise ValueError(
            f"the {'FP8' if math.isfinite(source_loss) else 'source'} model's logits hold NaN or Inf"
        )
    return Comparison(
        tokens,
        math.exp(source_loss / tokens),
        math.exp(min(fp8_loss / tokens, math.log(torch.finfo(torch.float64).max) - 1)),
        divergence / tokens,
        agreed / tokens,
        {name: divergences[name] / tokens for name in ranked},
        skip,
        divergence_with_skip / tokens,
    )
