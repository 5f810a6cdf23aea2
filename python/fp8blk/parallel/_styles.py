"""The styles. A layer keeps plain tensors, since its codes and its scales do not shard alike."""

import contextlib
import traceback
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard
from torch.distributed.tensor import parallel as torch_parallel

from .._ops.expectations import Refusal
from ..nn import Experts, Linear
from ..nn._experts import BatchedExperts
from ..nn._layer import QuantizedLayer
from ..nn._linear import GroupedLinear, ReadLinear
from . import _splits


def _name_of(layer: nn.Module) -> str:
    """`parallelize_module` tells a style no name, so it is looked up in the model that the call was given."""
    name = ""
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code is torch_parallel.parallelize_module.__code__:
            modules = frame.f_locals["module"].named_modules()
            name = next((path for path, module in modules if module is layer), name)
    return f"{name or 'the layer'}, {type(layer).__name__}({layer.extra_repr()}),"


@contextlib.contextmanager
def _naming(style: torch_parallel.ParallelStyle, layer: nn.Module) -> Iterator[None]:
    try:
        yield
    except Refusal as reason:
        raise ValueError(f"fp8blk.parallel.{type(style).__name__}: {_name_of(layer)} {reason}") from None


@contextlib.contextmanager
def _splitting(
    style: torch_parallel.ParallelStyle, layer: QuantizedLayer, mesh: DeviceMesh
) -> Iterator[None]:
    """Bring the whole layer to the mesh's device, with the source rank's values, for the block to split."""
    with _naming(style, layer):
        if mesh.ndim != 1:
            raise Refusal(f"needs a mesh of one dimension, not {mesh.ndim}; pass one, such as mesh['tp']")
        if isinstance(layer, (GroupedLinear, ReadLinear)):
            raise Refusal("is grouped, or has a parent that reads its whole weight; leave it whole")
        if layer._is_shard:
            raise Refusal("is split already; let one entry of the plan match it")
        if not any(parameter.is_meta for parameter in layer.parameters()):
            layer.to(mesh.device_type)
            layer._unprepare()
            if style.src_data_rank is not None:
                for parameter in layer.parameters():
                    parameter.data = parameter.data.contiguous()
                    as_bytes = parameter.data.view(-1).view(torch.uint8)  # gloo has no FP8
                    dist.broadcast(as_bytes, group=mesh.get_group(), group_src=style.src_data_rank)
        try:
            yield
            layer._is_shard = mesh.size() > 1
        finally:
            layer._prepare(widen=True)


def _in_layout(x: Tensor, mesh: DeviceMesh, given: Placement, wanted: Placement) -> DTensor:
    whole = x if isinstance(x, DTensor) else DTensor.from_local(x, mesh, [given], run_check=False)
    return whole.redistribute(placements=[wanted])


def _local(x: Tensor, mesh: DeviceMesh, given: Placement, wanted: Placement) -> Tensor:
    if given == wanted and not isinstance(x, DTensor):
        return x
    return _in_layout(x, mesh, given, wanted).to_local()


def _summed(y: Tensor, mesh: DeviceMesh) -> Tensor:
    """In place and without DTensor, whose host time would slow decoding."""
    dist.all_reduce(y, group=mesh.get_group())
    return y


def _add_collectives(
    style: torch_parallel.ColwiseParallel | torch_parallel.RowwiseParallel,
    layer: Linear,
    mesh: DeviceMesh,
    takes: Placement,
    gives: Placement,
) -> None:
    (input_layout,), (output_layout,) = style.input_layouts, style.output_layouts
    use_local_output = style.use_local_output

    def before(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return (_local(args[0] if args else kwargs["x"], mesh, input_layout, takes),), {}

    def after(_: nn.Module, args: tuple[Any, ...], y: Tensor) -> Tensor:
        if not use_local_output:
            return _in_layout(y, mesh, gives, output_layout)
        if gives.is_partial() and output_layout.is_replicate():
            return _summed(y, mesh)
        return _local(y, mesh, gives, output_layout)

    layer.register_forward_pre_hook(before, with_kwargs=True)
    layer.register_forward_hook(after)


class ColwiseParallel(torch_parallel.ColwiseParallel):
    """Split the output features of a `fp8blk.nn.Linear`. Any other module is split by torch's own style.

    Args:
        parts: for a fused weight, the output features of each part, or the number of equal parts. A rank
            gets its share of each, in the same order: 2 for gate and up, `(q, k, v)` sizes for QKV.
        head_dim: split only between heads of this width. If a part has fewer heads than there are ranks,
            neighbouring ranks hold the same head.
        input_layouts, output_layouts, use_local_output: as in torch's `ColwiseParallel`.
    """

    def __init__(
        self,
        *,
        parts: int | Sequence[int] = 1,
        head_dim: int | None = None,
        input_layouts: Placement | None = None,
        output_layouts: Placement | None = None,
        use_local_output: bool = True,
    ) -> None:
        super().__init__(
            input_layouts=input_layouts, output_layouts=output_layouts, use_local_output=use_local_output
        )
        sizes = [parts] if isinstance(parts, int) else list(parts)
        if min(sizes, default=0) < 1 or (head_dim is not None and head_dim < 1):
            raise ValueError(
                f"fp8blk.parallel.ColwiseParallel: parts is {parts} and head_dim is {head_dim}, expected "
                "counts >= 1; leave them out for a weight that is not fused"
            )
        self._parts, self._head_dim = parts, head_dim
        self._is_plain = parts == 1 and head_dim is None
        if not self._is_plain and (self.output_layouts != (Shard(-1),) or not use_local_output):
            raise ValueError(
                "fp8blk.parallel.ColwiseParallel: with parts or head_dim the ranks' outputs are not slices "
                "of the whole output; leave out output_layouts and use_local_output"
            )

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        if not isinstance(module, Linear):
            if self._is_plain:
                return super()._apply(module, device_mesh)
            with _naming(self, module):
                raise Refusal(
                    "is not a fp8blk.nn.Linear, as parts and head_dim need; call fp8blk.convert first"
                )
        with _splitting(self, module, device_mesh):
            rank, world_size = device_mesh.get_local_rank(), device_mesh.size()
            _splits.by_column(module, rank, world_size, self._parts, self._head_dim)
        _add_collectives(self, module, device_mesh, takes=Replicate(), gives=Shard(-1))
        return module


class RowwiseParallel(torch_parallel.RowwiseParallel):
    """Split the input features of a `fp8blk.nn.Linear`, and sum the ranks' results.

    The arguments are those of torch's `RowwiseParallel`, which splits any other module.
    """

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        if not isinstance(module, Linear):
            return super()._apply(module, device_mesh)
        with _splitting(self, module, device_mesh):
            _splits.by_row(module, device_mesh.get_local_rank(), device_mesh.size())
        _add_collectives(self, module, device_mesh, takes=Shard(-1), gives=Partial())
        return module


class ExpertParallel(torch_parallel.ParallelStyle):
    """Give each rank an equal run of the experts of a `fp8blk.nn.Experts`, and sum the ranks' results.

    Every rank is called with all the tokens and with the ids of the whole layer.
    """

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        if not isinstance(module, Experts):
            with _naming(self, module):
                raise Refusal("is not a fp8blk.nn.Experts; call fp8blk.convert first")
        with _splitting(self, module, device_mesh):
            if isinstance(module, BatchedExperts) or module.after_down is not None:
                raise Refusal("has experts that are not called by id, or a norm after them; leave it whole")
            _splits.by_expert(module, device_mesh.get_local_rank(), device_mesh.size())
        first = device_mesh.get_local_rank() * module.num_experts

        def local_ids(hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Any:
            # Other ranks' experts fall outside [0, num_experts), where the layer adds nothing.
            return (hidden_states, top_k_index - first, top_k_weights), {}

        module.register_forward_pre_hook(lambda _, args, kwargs: local_ids(*args, **kwargs), with_kwargs=True)
        module.register_forward_hook(lambda _, args, y: _summed(y, device_mesh))
        return module
