"""What transformers and vLLM make of each kind of quantized weight. Read from their source, and tested."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from torch import nn

from ... import _scales
from .layout import Layout, Route, unstacks_experts
from .merged import merged_layers
from .recipes import MXFP8, PER_CHANNEL, PER_TENSOR, Recipe
from .weights import Matrix


@dataclass(frozen=True)
class Entry:
    """One quantized matrix of a checkpoint that is to be written."""

    matrix: Matrix
    recipe: Recipe
    route: Route | None = None
    """None for a part that the model does not build."""

    @property
    def block_size(self) -> tuple[int, int]:
        assert self.recipe.block_size is not None
        return self.recipe.block_size

    @property
    def is_mxfp8(self) -> bool:
        return self.block_size == MXFP8 and self.recipe.scale_format == "ue8m0"

    @property
    def is_expert(self) -> bool:
        return len(self.matrix.shape) == 3 or bool(self.route and self.route.is_apart)

    def cut_sides(self) -> list[tuple[int, int]]:
        """The size and the number of blocks of each side that ends in part of a block."""
        sides = zip(self.matrix.shape[-2:], self.block_size, strict=True)
        return [
            (size, _scales.block_count(size, block)) for size, block in sides if block > 0 and size % block
        ]


Entries = Mapping[str, Entry]


def _by_route(entries: Entries) -> dict[Route, Entry]:
    return {entry.route: entry for entry in entries.values() if entry.route}


def _host(layout: Layout, route: Route) -> type:
    form = layout.parameters.forms[route.layers[0]]
    return nn.Linear if form is None or type(form.shell).__name__ == "FP8Linear" else type(form.shell)


def _is_tied(layout: Layout, entries: Entries) -> bool:
    targets = {target for route in _by_route(entries) for target in route.targets}
    return not targets.isdisjoint(layout.parameters.ties().values())


def transformers_misreads_fp8(layout: Layout, entries: Entries) -> str | None:
    """Why it would give wrong values, with no error, under `quant_method: fp8`."""
    for route, entry in _by_route(entries).items():
        if not layout.scales_follow(route):
            return f"it would not find the scales of {entry.matrix.name}"
    for entry in entries.values():
        # It takes the size of a block to be that of the weight over that of the scales.
        if entry.route and any(count > 1 and size % count == 0 for size, count in entry.cut_sides()):
            return f"{entry.matrix.name} is not whole blocks"
    return None


def transformers_must_dequantize(layout: Layout, entries: Entries) -> bool:
    """Whether it would put some codes into an unquantized module, if it kept the others in FP8."""

    def has_layer(route: Route) -> bool:
        layer, form = route.layers[0], layout.parameters.forms[route.layers[0]]
        if route.is_apart:
            return layer.endswith(".experts") and not (form and form.biases)
        host = _host(layout, route)
        is_linear = host is nn.Linear or "GroupedLinear" in host.__name__
        return is_linear and route.converter is None and ".experts." not in layer

    return _is_tied(layout, entries) or not all(map(has_layer, _by_route(entries)))


def transformers_misreads_compressed(layout: Layout, entries: Entries) -> str | None:
    """The same under `quant_method: compressed-tensors`, or why it would fail while reading the weights."""
    routes = _by_route(entries)
    if _is_tied(layout, entries):
        return "it would not tie the scales of layers that share a weight"
    if unstacks := unstacks_experts(layout.parameters.model):
        for name, matrix in layout.parameters.matrices.items():
            if len(matrix.shape) == 3 and (name not in layout.route_to or not layout.route_to[name].is_apart):
                return f"it would not find {name}, as it looks for a matrix for each expert"
    for route, entry in routes.items():
        if route.is_apart:
            is_read = unstacks or (route.converter and entry.block_size in (PER_CHANNEL, PER_TENSOR))
        elif not issubclass(_host(layout, route), nn.Linear) or entry.matrix.is_transposed:
            is_read = False
        else:
            is_read = entry.block_size[0] == 1 if route.converter else layout.scales_follow(route)
        if not is_read:
            return f"it has no reader for {entry.matrix.name} in this recipe"
    return None


def transformers_doubts(entries: Entries, is_compressed: bool) -> Iterator[str]:
    """What it needs for a checkpoint that it does not misread."""
    if is_compressed:
        yield "transformers needs the package compressed-tensors to read it"
    elif ragged := next(
        (e for e in entries.values() if e.route and any(n > 1 for _, n in e.cut_sides())), None
    ):
        yield f"transformers refuses it without a GPU, as {ragged.matrix.name} is not whole blocks"


def vllm_refusals(layout: Layout, entries: Entries) -> Iterator[str]:
    for entry in {entry.recipe: entry for entry in entries.values()}.values():
        (bn, bk), is_static = entry.block_size, entry.recipe.is_static
        if bk != -1 and bn != bk and not entry.is_mxfp8:
            yield f"its own kernels take square blocks, and not {bn} x {bk}"
        elif bk != -1 and is_static:
            yield "it takes no static input scales with blocks"
    for name, entry in entries.items():
        (rows, columns), (bn, bk) = entry.matrix.shape[-2:], entry.block_size
        is_down = bool(entry.route and entry.route.targets[0].endswith("down_proj"))
        if (entry.is_mxfp8 and columns % bk) or (entry.is_expert and bk > 0 and not is_down and rows % bn):
            yield f"{name} is not whole blocks"
            break
    modules = (name.removesuffix(".weight") for name, shape in layout.shapes.items() if len(shape) == 2)
    for _, parts in merged_layers(modules):
        found = [entries.get(f"{part}.weight") for part in parts]
        if len({entry and entry.recipe for entry in found}) > 1:
            yield f"it merges {' and '.join(parts)}, which are not quantized alike"
            break
        if any(e and e.block_size[0] > 0 and e.matrix.shape[-2] % e.block_size[0] for e in found[:-1]):
            yield f"it merges {' and '.join(parts)}, which are not whole blocks"
            break
