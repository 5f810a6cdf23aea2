# mypy: disable-error-code="import-not-found"
"""Decodes a dense model on one GPU with `_layer_chain`, which spans two of SGLang's layers.

No module's `forward` could do that, so this replaces the loop over the layers.
"""

import copy
import functools
import itertools
from typing import Any

import torch
from torch import Tensor

from ... import _config
from ..._fusion import layer_chain as chain_pass
from ..._ops.layer_chain import BLOCK_SIZE, layer_chain
from .linear import operands_of


def _plain_weight(layer: Any) -> tuple[Tensor, Tensor] | None:
    found = operands_of(layer)
    return found[:2] if found and found[2:] == (BLOCK_SIZE, "fp32", False) else None


def _arguments(layer: Any, following: Any) -> tuple[Any, ...] | None:
    """`layer_chain`'s, after the input and the residual. LoRA wraps a layer after the model is made."""
    linears = (
        layer.self_attn.o_proj,
        layer.mlp.gate_up_proj,
        layer.mlp.down_proj,
        following.self_attn.qkv_proj,
    )
    output, w13, w2, qkv = map(_plain_weight, linears)
    if not (output and w13 and w2 and qkv) or any(linear.bias is not None for linear in linears[:3]):
        return None
    mlp_norm, qkv_norm = layer.post_attention_layernorm, following.input_layernorm
    return (
        *output,
        mlp_norm.weight,
        *w13,
        *w2,
        qkv_norm.weight,
        *qkv,
        linears[3].bias,
        qkv_norm.variance_epsilon,
    )


def _attend(attention: Any, positions: Tensor, qkv: Tensor, batch: Any) -> Any:
    """What lies between the module's two projections."""
    inner = copy.copy(attention)
    inner._modules = attention._modules | dict.fromkeys(("qkv_proj", "o_proj"), lambda x: (x, None))
    return inner.forward(positions, qkv, batch)


def _decode(body: Any, x: Tensor, positions: Tensor, batch: Any, chains: list[Any]) -> Any:
    first, last = body.layers[0], body.layers[-1]
    (qkv, _), residual = first.self_attn.qkv_proj(first.input_layernorm(x)), x
    for layer, arguments in zip(body.layers, chains, strict=False):
        qkv, residual = layer_chain(_attend(layer.self_attn, positions, qkv, batch), residual, *arguments)
    x, _ = last.self_attn.o_proj(_attend(last.self_attn, positions, qkv, batch))
    x, residual = last.post_attention_layernorm(x, residual)
    return body.norm(last.mlp(x, batch), residual)[0]


def join_layers(body: Any) -> None:
    """`body` has the embedding, the layers and the last norm."""
    own = body.forward

    @functools.wraps(own)  # SGLang reads the signature
    def forward(
        input_ids: Tensor,
        positions: Tensor,
        forward_batch: Any,
        input_embeds: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        is_plain = (
            forward_batch.forward_mode.is_decode()
            and not torch.compiler.is_compiling()
            and input_embeds is None
            and not body.layers_to_capture
            and not any("forward" in vars(layer) for layer in body.layers)  # as when weights are offloaded
            and chain_pass.has_chain_kernel(input_ids.device, _config.DEFAULT)
        )
        chains = list(itertools.starmap(_arguments, itertools.pairwise(body.layers))) if is_plain else []
        if not chains or not all(chains):
            return own(input_ids, positions, forward_batch, input_embeds, *args, **kwargs)
        return _decode(body, body.embed_tokens(input_ids), positions, forward_batch, chains)

    body.forward = forward
