"""Puts the rewrites among Inductor's passes, after any that the user has set."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch._dynamo import config as dynamo_config
from torch._inductor import config
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files
from torch.fx import Graph

from .._config import DEFAULT
from .rewrites import fuse


def rewrites_id() -> tuple[bytes, int]:
    """What the rewrites depend on besides the graph: their source, and FP8BLK_BACKEND."""
    return get_hash_for_files(tuple(sorted(map(str, Path(__file__).parent.glob("*.py"))))), DEFAULT


class FusionPass(CustomGraphPass):
    def __init__(self, earlier: Any = None, specialized_floats: bool = False) -> None:
        """The arguments are the settings as they were: `earlier` is a pass, a list of passes or None."""
        self.earlier, self.specialized_floats = earlier, specialized_floats

    def _earlier_passes(self) -> list[Callable[[Graph], None]]:
        if isinstance(self.earlier, (list, tuple)):
            return list(self.earlier)
        return [] if self.earlier is None else [self.earlier]

    def __call__(self, graph: Graph) -> None:
        for earlier in self._earlier_passes():
            earlier(graph)
        fuse(graph)

    def uuid(self) -> Any:
        ids = [
            other.uuid() if isinstance(other, CustomGraphPass) else None for other in self._earlier_passes()
        ]
        if not all(ids):
            return None  # a pass without an id turns Inductor's cache off, with or without us
        return *rewrites_id(), *ids


def install() -> None:
    config.post_grad_custom_pre_pass = FusionPass(
        config.post_grad_custom_pre_pass, dynamo_config.specialize_float
    )
    dynamo_config.specialize_float = True


def uninstall() -> None:
    if isinstance(ours := config.post_grad_custom_pre_pass, FusionPass):
        config.post_grad_custom_pre_pass, dynamo_config.specialize_float = (
            ours.earlier,
            ours.specialized_floats,
        )
