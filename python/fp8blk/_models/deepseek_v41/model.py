"""The whole model, as transformers calls, loads and saves it."""

import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache, GenerationMixin, PreTrainedModel
from transformers.conversion_mapping import register_checkpoint_conversion_mapping
from transformers.core_model_loading import Concatenate, MergeModulelist, WeightConverter
from transformers.modeling_outputs import CausalLMOutputWithPast
from transformers.utils import can_return_tuple

from .compression import Shared
from .config import DeepseekV41Config
from .folder import Folder
from .history import History, Step, rows_at
from .layer import DeepseekV41Layer, collapsed


def _real_tokens(input_ids: Tensor, attention_mask: Tensor | None) -> Tensor:
    """On the CPU. The mask also covers the cache's tokens."""
    if attention_mask is None:
        return torch.ones(input_ids.shape, dtype=torch.bool, device="cpu")
    own = attention_mask[:, -input_ids.shape[1] :] if isinstance(attention_mask, Tensor) else None
    if own is None or own.shape != input_ids.shape:
        raise ValueError(
            "fp8blk: DeepSeek V4.1 takes an attention_mask [batch, tokens] that covers input_ids "
            f"{list(input_ids.shape)}, and no other kind"
        )
    return own.cpu() != 0


def _check_positions(position_ids: Tensor, order: Tensor, counts: Tensor) -> None:
    """The model counts positions itself, and would let packed sequences see each other."""
    gaps = position_ids.cpu().expand_as(order).gather(1, order).diff()
    if ((gaps != 1) & (torch.arange(1, order.shape[1], device="cpu") < counts)).any():
        raise ValueError(
            "fp8blk: DeepSeek V4.1 got position_ids that do not count up by one; pad the sequences on the "
            "left, with an attention_mask, instead of packing them"
        )


class DeepseekV41ForCausalLM(PreTrainedModel, GenerationMixin):
    config_class = DeepseekV41Config
    base_model_prefix = "model"
    supports_gradient_checkpointing = True
    _input_embed_layer = "embed"
    _no_split_modules = [DeepseekV41Layer.__name__]  # noqa: RUF012
    _no_placement_params = ["engram.embed.weight"]  # noqa: RUF012
    _keep_in_fp32_modules_strict = ["hc_attn_", "hc_ffn_", "attn_sink", "gate.bias"]  # noqa: RUF012
    _keys_to_ignore_on_load_unexpected = [r"^(mtp\.|vision\.|aligner\.|image_)", r"\.bias_vl$"]  # noqa: RUF012

    def __init__(self, config: DeepseekV41Config, folder: Folder | None = None) -> None:
        """Without the `folder` that it is read from, the model only shows its shapes."""
        super().__init__(config)
        text, self.folder = config.text_config, folder
        text.check_sources()
        self.embed = nn.Embedding(text.vocab_size, text.hidden_size)
        self.layers = nn.ModuleList(DeepseekV41Layer(text, layer) for layer in range(text.num_hidden_layers))
        self.norm = nn.RMSNorm(text.hidden_size, text.rms_norm_eps)
        self.head = nn.Linear(text.hidden_size, text.vocab_size, bias=False)
        self.post_init()

    def get_output_embeddings(self) -> nn.Module:
        return self.head

    def _hidden_states(self, tokens: Tensor, step: Step, keeps_all: bool) -> list[Tensor]:
        """The streams before each layer if they are kept, and then the head's input."""
        assert self.folder is not None, "load the model with fp8blk.from_pretrained"
        rows = self.folder.hasher(tokens.cpu(), step) if self.folder.hasher else {}
        x = self.embed(tokens)
        step = step._replace(positions=step.positions.to(x.device), counts=step.counts.to(x.device))
        streams = x[:, :, None].expand(-1, -1, self.config.text_config.hc_mult, -1)
        shares = torch.eye(
            1, streams.shape[2], dtype=torch.float32, device=x.device
        )  # the first stream alone
        shared, states = Shared(), []
        for number, layer in enumerate(self.layers):
            states += [streams] * keeps_all
            own_rows = rows[number].to(streams.device) if number in rows else None
            streams, shares, shared = layer(streams, shares, shared, step, own_rows)
        return [*states, self.norm(collapsed(streams, shares))]

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Any = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        output_hidden_states: bool | None = None,
        past_key_values: Any = None,
        pixel_values: Any = None,
        **kwargs: Any,
    ) -> CausalLMOutputWithPast:
        """As for transformers' models. Its earlier versions name the cache `past_key_values`."""
        text = self.config.text_config
        if pixel_values is not None or kwargs.get("images") is not None:
            raise ValueError("fp8blk: DeepSeek V4.1 runs on text alone here; for images, use vLLM or SGLang")
        if input_ids is None or kwargs.get("inputs_embeds") is not None:
            raise ValueError(
                "fp8blk: DeepSeek V4.1 takes input_ids, whose n-grams it hashes, not inputs_embeds"
            )
        cache = past_key_values if cache is None else cache
        if self.training and torch.is_grad_enabled() and self.layers[0].gradient_checkpointing:
            cache = None  # a layer that runs twice would add to it twice
        elif cache is None and (text.use_cache if use_cache is None else use_cache):
            cache = DynamicCache()
        history = None if cache is None else History.of(cache)

        is_real = _real_tokens(input_ids, attention_mask)
        order, counts = (~is_real).argsort(dim=1, stable=True), is_real.sum(1, keepdim=True)
        if position_ids is not None:
            _check_positions(position_ids, order, counts)
        lengths = history.lengths[:, None] if history and history.columns else torch.zeros_like(counts)
        step = Step(lengths + torch.arange(order.shape[1], device="cpu"), counts, int(lengths.max()), history)
        states = self._hidden_states(rows_at(input_ids, order), step, bool(output_hidden_states))
        if history:
            history.columns, history.lengths = history.columns + order.shape[1], (lengths + counts)[:, 0]

        states = [rows_at(each, order.argsort(1)) for each in states]
        kept = slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep
        logits = self.head(states[-1][:, kept])
        loss = None if labels is None else self.loss_function(logits, labels, text.vocab_size, **kwargs)
        return CausalLMOutputWithPast(loss, logits, cache, tuple(states) if output_hidden_states else None)

    def save_pretrained(
        self, save_directory: str | os.PathLike[str], is_main_process: bool = True, *args: Any, **kwargs: Any
    ) -> None:
        super().save_pretrained(save_directory, is_main_process, *args, **kwargs)
        is_whole = not getattr(self, "_hf_peft_config_loaded", False)
        if self.folder and is_whole and self.should_save_on_this_rank(is_main_process):
            self.folder.complete(Path(save_directory))


register_checkpoint_conversion_mapping(
    DeepseekV41ForCausalLM.__name__,
    [
        WeightConverter(
            [".experts.*.w1.weight", ".experts.*.w3.weight"],
            ".experts.gate_up_proj",
            [MergeModulelist(0), Concatenate(1)],
        ),
        WeightConverter(".experts.*.w2.weight", ".experts.down_proj", [MergeModulelist(0)]),
    ],
    overwrite=True,
)
