"""The list of unquantized layers in a written config. A server casts to FP8 whatever the list lacks."""

from collections.abc import Collection, Iterator

from torch import nn

from .layout import EXPERT_MATRIX, Layout, Shapes
from .merged import merged_layers
from .parameters import layer_of

_NO_LINEAR_LAYERS = (nn.Embedding, nn.modules.conv._ConvNd)


def _stored_matrices(layout: Layout, quantized: Collection[str], others: Shapes) -> Iterator[tuple[str, int]]:
    """Those that are unquantized, with the number of their dimensions."""
    for route in layout.routes:
        module = layout.parameters.model.get_submodule(route.layers[0])
        if not isinstance(module, _NO_LINEAR_LAYERS) and route.names[0] not in quantized:
            yield from ((name, len(layout.shapes[name])) for name in route.names)
            yield from ((name, layout.parameters.tensors[name].dim()) for name in route.targets)
    for name, shape in ({name: layout.shapes[name] for name in layout.strays} | dict(others)).items():
        if name not in quantized:
            yield name, len(shape)
    # A tied head is in no file.
    for name, matrix in layout.parameters.matrices.items():
        original = layout.route_to.get(layout.parameters.ties().get(name, ""))
        if name not in layout.route_to and not (original and original.names[0] in quantized):
            yield name, len(matrix.shape)


def left_alone(layout: Layout, quantized: Collection[str], others: Shapes) -> tuple[list[str], list[str]]:
    """The linear layers and the experts, by the file's names, by transformers' and by those of merged layers.

    Args:
        quantized: the stored names of the quantized weights.
        others: tensors that are written beside the layout's.
    """
    linears: dict[str, None] = {}
    experts: dict[str, None] = {}
    for name, dims in _stored_matrices(layout, quantized, others):
        expert = EXPERT_MATRIX.fullmatch(name)
        if dims == 2 and expert and expert["layer"].endswith("experts"):
            experts[expert["layer"]] = None
        elif dims == 2 and name.endswith(".weight"):
            linears[layer_of(name)] = None
        elif dims == 3 and (name in layout.parameters.matrices or "experts" in layer_of(name)):
            experts[layer_of(name)] = None
        elif dims == 3 and name.endswith(".weight"):  # a stack that is named like a linear layer
            experts |= dict.fromkeys([layer_of(name), f"{layer_of(layer_of(name))}.experts"])

    done = [layer_of(name) for name in quantized]
    done += [layer for route in layout.routes if route.names[0] in quantized for layer in route.layers]
    for names, parts in list(merged_layers([*linears, *done])):
        if all(part in linears for part in parts):
            linears |= dict.fromkeys(names)
    # Readers take a name to stand for all that is below it.
    above = {name.rsplit(".", depth)[0] for name in done for depth in range(name.count(".") + 1)}
    return sorted(linears.keys() - above), sorted(experts.keys() - above)
