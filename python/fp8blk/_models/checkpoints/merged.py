"""The projections that servers merge into one layer, which then has one recipe."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

# The servers' names for the merged layer, and its parts in order. They are merged where the first is found.
_MERGED = (
    (("qkv_proj", "qkv"), ("q_proj", "k_proj", "v_proj")),
    (("qkv_proj", "qkv"), ("query", "key", "value")),
    (("qkv_proj", "qkv"), ("q", "k", "v")),
    (("qkv_proj", "merged_qkv"), ("wq", "wk", "wv")),
    (("kv_proj",), ("key_proj", "value_proj")),
    (("qkvr",), ("wq_du", "wk_dv", "wv_dv", "wr_du")),
    (("gate_up_proj",), ("gate_proj", "up_proj")),
    (("gate_up_proj", "w13"), ("w1", "w3")),
    (("gate_up_proj", "fc13"), ("fc1", "fc3")),
    (("fused_qkv_a_proj",), ("q_a_proj", "kv_a_proj_with_mqa")),
    (("fused_wqa_wkv",), ("wq_a", "wkv")),
    (("fused_wkv_wgate",), ("wkv", "wgate")),
    (("wk_weights_proj",), ("wk", "weights_proj")),
    (("in_proj_qkvz",), ("in_proj_qkv", "in_proj_z")),
    (("in_proj_ba",), ("in_proj_b", "in_proj_a")),
    (("in_proj_qkvgfab",), ("f_a_proj", "q_proj", "k_proj", "v_proj", "b_proj", "g_proj", "g_a_proj")),
    (("input_mix_weight_down_block_inject",), ("input_mix_weight_down", "block_inject_weight")),
)


def merged_layers(modules: Iterable[str]) -> Iterator[tuple[list[str], list[str]]]:
    """The names of each merged layer and of its parts, among modules that have a checkpoint's names."""
    children = defaultdict(set)
    for module in modules:
        parent, dot, child = module.rpartition(".")
        children[parent + dot].add(child)
    for prefix, found in children.items():
        for names, parts in _MERGED:
            if parts[0] in found and len(present := [part for part in parts if part in found]) > 1:
                yield [prefix + name for name in names if name not in found], [prefix + p for p in present]
