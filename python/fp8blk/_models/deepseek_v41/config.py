"""The keys of `config.json`. Sizes that it leaves out are those of V4.1-Flash."""

import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar

from transformers import PreTrainedConfig

_CHOICES = {
    "scoring_func": ("sqrtsoftplus", "sigmoid"),
    "topk_method": ("noaux_tc",),
    "num_key_value_heads": (1,),
    "tie_word_embeddings": (False,),
}


class TextConfig(PreTrainedConfig):
    model_type = "deepseek_v41_text"
    base_config_key = "text_config"

    vocab_size: int = 129280
    hidden_size: int = 5120
    num_hidden_layers: int = 40
    rms_norm_eps: float = 1e-20
    use_cache: bool = True

    num_attention_heads: int = 64
    head_dim: int = 512
    qk_rope_head_dim: int = 64
    q_lora_rank: int = 1280
    o_lora_rank: int = 1024
    o_groups: int = 8
    sliding_window: int = 128
    rope_theta: float = 10000
    compress_rope_theta: float = 160000
    rope_scaling: dict[str, Any] | None = None

    compress_ratios: Sequence[int] = ()
    kv_source_layer_ids: Sequence[int] = ()
    index_source_layer_ids: Sequence[int] = ()
    index_n_heads: int = 32
    index_head_dim: int = 128
    index_topk: int = 512
    candidate_source_layer_id: int = -1
    candidate_topk_blocks: int = 2048
    candidate_block_size: int = 8

    n_routed_experts: int = 384
    n_shared_experts: int = 1
    num_experts_per_tok: int = 6
    moe_intermediate_size: int = 2304
    hidden_act: str = "silu"
    swiglu_limit: float | None = 10.0
    scoring_func: str = "sqrtsoftplus"
    norm_topk_prob: bool = True
    routed_scaling_factor: float = 1.5

    hc_mult: int = 4
    hc_sinkhorn_iters: int = 20
    hc_eps: float = 1e-6

    engram_layer_ids: Sequence[int] = ()
    engram_num_embeddings: Sequence[int] = ()
    engram_max_ngram_size: int = 4
    engram_vocab_size: int = 16000000
    engram_n_heads: int = 8
    engram_head_dim: int = 256
    engram_pad_token_id: int = 2
    engram_compressed_vocab_size: int = 99092

    def __post_init__(self, **others: Any) -> None:
        if respelled := others.pop("rope_parameters", None):  # by a program that saved it with transformers
            self.rope_scaling, self.rope_theta = respelled, respelled.get("rope_theta", self.rope_theta)
        super().__post_init__(**others)
        for key, choices in _CHOICES.items():
            if (value := getattr(self, key, choices[0])) not in choices:
                raise ValueError(f"{key} is {value!r}, expected {' or '.join(map(repr, choices))}")
        if self.rope_kind not in ("default", "yarn"):
            raise ValueError(f"rope_scaling is of the type {self.rope_kind!r}, expected 'yarn'")
        if len(self.engram_num_embeddings) != len(self.engram_layer_ids):
            raise ValueError(
                "engram_num_embeddings is not as long as engram_layer_ids, expected a size for each"
            )

    @property
    def rope_kind(self) -> str:
        scaling = self.rope_scaling or {}
        return str(scaling.get("rope_type", scaling.get("type", "default"))).lower()

    def check_sources(self) -> None:
        """A layer that reads compressed entries needs an earlier one to have made them and chosen some."""
        if len(self.compress_ratios) < self.num_hidden_layers:
            raise ValueError(
                f"compress_ratios has {len(self.compress_ratios)} values, expected one for each of "
                f"{self.num_hidden_layers} layers"
            )
        source = -1
        for layer, ratio in enumerate(self.compress_ratios[: self.num_hidden_layers]):
            source = layer if layer in self.kv_source_layer_ids else source
            if ratio and (source not in self.index_source_layer_ids or self.compress_ratios[source] != ratio):
                raise ValueError(
                    f"layer {layer} has the compress ratio {ratio}, expected the same in the last of "
                    "kv_source_layer_ids up to it, and that layer in index_source_layer_ids"
                )
            narrows = layer in self.index_source_layer_ids and 0 <= self.candidate_source_layer_id < layer
            if narrows and (
                self.candidate_source_layer_id not in self.index_source_layer_ids
                or self.candidate_source_layer_id < source
            ):
                raise ValueError(
                    f"candidate_source_layer_id is {self.candidate_source_layer_id}, expected one of "
                    f"index_source_layer_ids with the same entries as layer {layer}"
                )


def _pop_text_keys(content: dict[str, Any]) -> dict[str, Any]:
    own, common = ({field.name for field in dataclasses.fields(c)} for c in (TextConfig, PreTrainedConfig))
    return {key: content.pop(key) for key in content.keys() & {*(own - common), "rope_parameters", *_CHOICES}}


class DeepseekV41Config(PreTrainedConfig):
    model_type = "deepseek_v41"
    sub_configs: ClassVar = {"text_config": TextConfig}

    text_config: Any = None

    def __post_init__(self, **others: Any) -> None:
        if self.text_config is None:  # SGLang's form, with every key at the top
            self.text_config = _pop_text_keys(others)
        if isinstance(self.text_config, dict):
            self.text_config = TextConfig(**self.text_config)
        super().__post_init__(**others)

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **overrides: Any) -> Any:
        """An override such as `num_hidden_layers` is for the text's config."""
        if changes := _pop_text_keys(overrides):
            overrides["text_config"] = overrides.get("text_config", {}) | changes
        return super().from_dict(config_dict, **overrides)
