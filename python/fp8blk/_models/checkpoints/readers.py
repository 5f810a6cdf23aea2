"""What transformers and vLLM make of each kind of quantized weight. Read from their source, and tested."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from torch import nn

from ... import _scales
from .layout import Layout, Route, is_llama_4
from .merged import merged_layers
from .parameters import layer_of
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

    @property
    def cuts_gate(self) -> bool:
        """Whether it is experts whose gate ends in part of a block, so that up's blocks start out of step."""
        is_down = bool(self.route and self.route.targets[0].endswith("down_proj"))
        return self.is_expert and not is_down and self.matrix.shape[-2] % abs(self.block_size[0]) > 0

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


def transformers_must_dequantize(layout: Layout, entries: Entries, left: list[str]) -> bool:
    """Whether it would put some codes into an unquantized module, if it kept the others in FP8."""

    # It leaves every module whose name ends as a listed one does.
    endings = (*left, *(layout.parameters.model._keep_in_fp32_modules or ()))

    def has_layer(route: Route, entry: Entry) -> bool:
        layer, form = route.layers[0], layout.parameters.forms[route.layers[0]]
        if layer.endswith(endings):
            return False
        if route.is_apart:
            return layer.endswith(".experts") and not (form and form.biases) and not entry.cuts_gate
        host = _host(layout, route)
        is_linear = host is nn.Linear or "GroupedLinear" in host.__name__
        return is_linear and route.converter is None and ".experts." not in layer

    return _is_tied(layout, entries) or not all(has_layer(*item) for item in _by_route(entries).items())


def transformers_misreads_compressed(layout: Layout, entries: Entries) -> str | None:
    """The same under `quant_method: compressed-tensors`, or why it would fail while reading the weights."""
    routes = _by_route(entries)
    if _is_tied(layout, entries):
        return "it would not tie the scales of layers that share a weight"
    if unstacks := is_llama_4(layout.parameters.model):
        for name, matrix in layout.parameters.matrices.items():
            if len(matrix.shape) == 3 and (name not in layout.route_to or not layout.route_to[name].is_apart):
                return f"it would not find {name}, as it looks for a matrix for each expert"
    for route, entry in routes.items():
        if any(count > 1 for _, count in entry.cut_sides()):
            return f"{entry.matrix.name} is not whole blocks"
        if route.is_apart:
            is_read = unstacks or (route.converter and entry.block_size in (PER_CHANNEL, PER_TENSOR))
        elif not issubclass(_host(layout, route), nn.Linear) or entry.matrix.is_transposed:
            is_read = False
        else:
            is_read = entry.block_size[0] == 1 if route.converter else layout.scales_follow(route)
        if not is_read:
            return f"it has no reader for {entry.matrix.name} in this recipe"
    return None


def transformers_doubts(layout: Layout, entries: Entries, is_compressed: bool) -> Iterator[str]:
    """What it needs for a checkpoint that it does not misread."""
    in_use = {route.converter for route in _by_route(entries)} if is_compressed else set()
    if splitter := next((converter for converter in layout.splitters if converter not in in_use), None):
        yield (
            "transformers 5.27 refuses it, as it reads this architecture only if a weight that matches "
            f"{splitter.source_patterns[0]} has scales per channel"
        )
    elif any(route.is_apart and len(route.targets) > 1 for route in layout.routes):
        yield "transformers refuses it whenever it dequantizes, as the files join several layers' experts"
    elif is_compressed:
        yield "transformers needs the package compressed-tensors to read it"
    elif ragged := next(
        (e for e in entries.values() if e.route and any(n > 1 for _, n in e.cut_sides())), None
    ):
        yield f"transformers refuses it without a GPU, as {ragged.matrix.name} is not whole blocks"


def vllm_permutes_rows(layout: Layout, name: str) -> bool:
    """Whether it moves rows of this weight's merged layer, which only scales for each row survive."""
    return is_llama_4(layout.parameters.model) and name.endswith(
        ("q_proj.weight", "k_proj.weight", "v_proj.weight")
    )


def vllm_cuts_blocks(layout: Layout, matrix: Matrix, bn: int) -> bool:
    """Whether a file fuses several projections in this matrix, and vLLM may part them within a block."""
    config, (rows, width) = layout.parameters.config.get_text_config(), matrix.shape[-2:]
    key = layer_of(matrix.name).rpartition(".")[2]
    if bn == -1 or len(matrix.shape) > 2 or matrix.is_transposed:
        return False
    if key == "gate_up_proj":
        return rows // 2 % bn > 0
    if key == "query_key_value" and config.model_type in ("bloom", "falcon"):  # stored head by head
        return bool(width // config.num_attention_heads % bn)
    if key in ("qkv_proj", "c_attn") and rows != 3 * width and hasattr(config, "num_attention_heads"):
        queries = config.num_attention_heads * (getattr(config, "head_dim", None) or 0) or width
        return bool(queries % bn or (rows - queries) // 2 % bn)
    return False


def _merged(layout: Layout, entries: Entries) -> Iterator[tuple[list[str], list[Entry | None]]]:
    modules = (name.removesuffix(".weight") for name, shape in layout.shapes.items() if len(shape) == 2)
    for _, parts in merged_layers(modules):
        found = [entries.get(f"{part}.weight") for part in parts]
        if not any(entry and entry.is_expert for entry in found):
            yield parts, found


def ragged_merge(layout: Layout, entries: Entries) -> list[str] | None:
    """The parts of a merged layer, if one starts within a block.

    vLLM refuses that as compressed-tensors, but under `quant_method: fp8` it silently shifts the scales.
    """
    for parts, found in _merged(layout, entries):
        if any(e and e.matrix.shape[-2] % abs(e.block_size[0]) for e in found[:-1]):
            return parts
    return None


def vllm_misreads(layout: Layout, entries: Entries) -> str | None:
    """It reads the scales of all parts of a merged layer in the recipe of one, and no config stops that."""
    for parts, found in _merged(layout, entries):
        if len({(entry.block_size, entry.is_mxfp8) for entry in found if entry}) > 1:
            return f"it merges {' and '.join(parts)}, which have different recipes"
    return None


def _vllm_refusal(entry: Entry) -> str | None:
    matrix = entry.matrix
    if entry.cuts_gate or (entry.is_mxfp8 and matrix.shape[-1] % entry.block_size[1]):
        return f"{matrix.name} is not whole blocks"
    if entry.is_expert and entry.block_size == PER_CHANNEL and entry.recipe.is_static:
        return "its experts take static input scales only with one scale a matrix"
    is_renamed_stack = len(matrix.shape) == 3 and matrix.name.endswith("_linear.weight")
    if is_renamed_stack or (matrix.is_transposed and len(matrix.shape) == 2):
        return f"it has no reader for the scales of {matrix.name}"
    return None


def vllm_doubts(layout: Layout, entries: Entries) -> Iterator[str]:
    """What it needs for a checkpoint that its loader takes, at least for some architectures."""
    for entry in entries.values():
        if not entry.is_expert and vllm_cuts_blocks(layout, entry.matrix, entry.block_size[0]):
            yield f"vLLM may refuse it, as the projections in {entry.matrix.name} are not whole blocks"
            break
    for bn, bk in {entry.block_size for entry in entries.values() if not entry.is_expert}:
        if bn == bk and bn not in (-1, 128):
            yield (
                f"{'on GPUs other than Hopper, ' * (bn == 64)}vLLM needs --linear-backend triton or fp8blk's "
                f"plugin for blocks of {bn} x {bk}; it runs a block size of 1x-1, per channel, anywhere"
            )


def is_only_served_as_published(layout: Layout) -> bool:
    """Servers would take such a model's unquantized tables for codes."""
    return bool(layout.parameters.config.model_type == "deepseek_v41")


def vllm_refusals(layout: Layout, entries: Entries) -> Iterator[str]:
    for entry in {entry.recipe: entry for entry in entries.values()}.values():
        (bn, bk), is_static = entry.block_size, entry.recipe.is_static
        if bk != -1 and bn != bk and not entry.is_mxfp8:
            yield f"its own kernels take square blocks, and not {bn} x {bk}"
        elif bk != -1 and is_static:
            yield "it takes no static input scales with blocks"
    if layout.parameters.config.model_type == "gpt_oss" and any(
        entry.is_expert for entry in entries.values()
    ):
        yield "its FP8 experts have no biases"
    if is_only_served_as_published(layout):
        yield "it reads DeepSeek V4.1 only in the published form, with MXFP8 n-gram tables"
    if layout.parameters.config.model_type == "cosmos3_edge":
        yield "it reads this architecture only from the subfolders of a Diffusers pipeline"
    if reason := next(filter(None, map(_vllm_refusal, entries.values())), None):
        yield reason
    for parts, found in _merged(layout, entries):
        if len({entry and entry.recipe for entry in found}) > 1:
            yield f"it merges {' and '.join(parts)}, which are not quantized alike"
            break
    if ragged := ragged_merge(layout, entries):
        yield f"it merges {' and '.join(ragged)}, which are not whole blocks"
