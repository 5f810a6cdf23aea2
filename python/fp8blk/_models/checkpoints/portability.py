"""Chooses the recipe and the layers of a transformers model so that its checkpoint is read everywhere."""

from collections.abc import Sequence
from typing import Any

from ...nn._layer import QuantizedLayer
from .layout import Layout, Route, WrittenLayout, is_llama_4
from .merged import merged_layers
from .parameters import Parameters
from .readers import Entry, transformers_misreads_compressed, vllm_cuts_blocks
from .recipes import PER_CHANNEL, Recipe

_BLOCKS = ((128, 128), (64, 64), (32, 32))
_NEARLY_ALL = 0.8
"""Larger blocks are faster, and are taken if they fit this share of the weights that the smallest fit."""
_MOST = 0.5
"""Below this share in blocks, scales are per channel. That needs another package in transformers."""

Reasons = dict[str, str]


def _groups(layout: Layout) -> list[list[str]]:
    """The layers that a file or a server holds as one."""
    layers = {
        name.removesuffix(".weight"): route.layers
        for route in layout.routes
        if not route.is_apart and route.targets[0] in layout.parameters.matrices
        for name in route.names
    }
    merged = ([layer for part in parts for layer in layers[part]] for _, parts in merged_layers(layers))
    return [group for group in (*layers.values(), *merged) if len(set(group)) > 1]


def _with_their_groups(groups: list[list[str]], taken: set[str], reasons: Reasons) -> Reasons:
    reasons = dict(reasons)
    for group in groups * 2:  # a layer is in two groups at most
        if left := [layer for layer in group if layer not in taken or layer in reasons]:
            for layer in taken.intersection(group).difference(reasons):
                reasons[layer] = f"servers merge it with {left[0].rpartition('.')[2]}, which is left"
    return reasons


def _is_unread_stack(layout: Layout, route: Route) -> bool:
    """Whether it is experts whose scales transformers would drop, in any recipe."""
    is_stack = len(layout.parameters.matrices[route.targets[0]].shape) == 3
    return is_stack and not layout.scales_follow(route) and not is_llama_4(layout.parameters.model)


def _misfit(layout: Layout, route: Route, block_size: tuple[int, int]) -> str | None:
    """Why transformers or vLLM would not read these weights in this recipe."""
    bundle = layout.bundle(route)
    assert bundle is not None
    bn, bk = block_size
    if len(bundle.held[0].shape) == 2 and not layout.scales_follow(route):
        return "transformers would not find its scales; name a block size to quantize it all the same"
    is_cut = not route.is_apart and vllm_cuts_blocks(layout, bundle.stored[0], bn)
    if is_cut or (bk != -1 and any(m.half_rows % bn or m.shape[-1] % bk for m in bundle.held)):
        return f"it is not whole blocks of {bn} x {bk}; name a block size to quantize it all the same"
    if not bundle.keeps_blocks(bn):
        return "checkpoints hold its rows in another order; name a block size to quantize it all the same"
    return None


def _best_recipe(
    layout: Layout, sizes: dict[tuple[int, int], int], by_channel: list[Route]
) -> tuple[int, int]:
    """`sizes` counts the weights that each recipe fits, and `by_channel` leads to those of the last."""
    splitters, used = set(layout.splitters), {route.converter for route in by_channel}
    if is_llama_4(layout.parameters.model) or (splitters and splitters <= used):
        return PER_CHANNEL  # transformers reads these only as compressed-tensors
    in_blocks = sizes[_BLOCKS[-1]]
    if in_blocks < _MOST * sizes[PER_CHANNEL]:
        return PER_CHANNEL
    best = next(block for block in _BLOCKS if sizes[block] >= _NEARLY_ALL * in_blocks)
    if best != _BLOCKS[-1]:
        return best
    # vLLM's own choice of kernel fails on the smallest blocks.
    bundles = ((route, layout.bundle(route)) for route in by_channel)
    entries = {m.name: Entry(m, Recipe(PER_CHANNEL), route) for route, b in bundles if b for m in b.stored}
    return best if transformers_misreads_compressed(layout, entries) else PER_CHANNEL


def fit(
    model: Any, names: Sequence[str], block_size: tuple[int, int] | None, *, keeps_names: bool
) -> tuple[tuple[int, int], Reasons, frozenset[str]]:
    """The block size, the reason for each named layer that is better left, and those to quantize on load.

    With a `block_size`, only those are left that are merged with a layer that is left. With `keeps_names`
    none is, and saving says who would refuse the checkpoint.
    """
    parameters = Parameters(model)
    done = {name: module for name, module in model.named_modules() if isinstance(module, QuantizedLayer)}
    layers = [name for name in names if name in parameters.layers]
    try:
        layout = WrittenLayout(parameters, None, [*layers, *done])
    except ValueError:  # No checkpoint holds this model, which saving it will say.
        return block_size or _BLOCKS[0], {}, frozenset()
    groups, taken = [] if keeps_names else _groups(layout), {*names, *done}
    routes = {
        layout.route_to[m.name]
        for layer in layers
        for m in parameters.layers[layer]
        if m.name in layout.route_to
    }
    unwritable = {
        layer: "transformers makes it from a checkpoint's tensors in a way that codes cannot follow"
        for route in routes
        if layout.bundle(route) is None
        for layer in route.layers
    }

    def with_groups(reasons: Reasons) -> Reasons:
        reasons = _with_their_groups(groups, taken, reasons)
        return {name: reasons[name] for name in names if name in reasons}

    if block_size is not None:
        return block_size, {} if keeps_names else with_groups(unwritable), frozenset()

    # Experts are most of a model, so they are not left for the sake of its checkpoint.
    on_load = frozenset(n for route in routes if _is_unread_stack(layout, route) for n in route.layers)
    routes = {route for route in routes if on_load.isdisjoint(route.layers)}
    layers = [layer for layer in layers if layer not in on_load]

    def left_by(block: tuple[int, int]) -> Reasons:
        misfits = ((route, _misfit(layout, route, block)) for route in routes if layout.bundle(route))
        return with_groups(
            unwritable | {layer: why for route, why in misfits if why for layer in route.layers}
        )

    # The recipe is chosen for the language model, and towers are quantized as far as they fit it.
    decoder = set(model.get_decoder().modules())
    counted = [layer for layer in layers if model.get_submodule(layer) in decoder] or layers

    def size(left: Reasons) -> int:
        return sum(
            m.rows * m.shape[-1] for layer in counted if layer not in left for m in parameters.layers[layer]
        )

    options = {block: left_by(block) for block in (*_BLOCKS, PER_CHANNEL)}
    sizes = {block: size(left) for block, left in options.items()}
    by_channel = [route for route in routes if route.layers[0] not in options[PER_CHANNEL]]
    best = _best_recipe(layout, sizes, by_channel)
    in_use = {layer.block_size for layer in done.values()}
    best = next((block for block in options if block in in_use), best)
    return best, {} if keeps_names else options[best], on_load
