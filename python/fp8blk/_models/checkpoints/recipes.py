"""What a checkpoint's config says of its quantization, in each publisher's spelling."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from .files import CONFIG, read_json
from .sections import Section

MODELOPT_CONFIG = "hf_quant_config.json"

PLAIN_STATE_DICT = "only_for_fp8blk"
"""An `activation_scheme` that no other program reads."""

ON_LOAD = "quantized_on_load"
"""Our key for the weights that the files hold unquantized for other programs' sake. They pass over it."""

PER_TENSOR, PER_CHANNEL, MXFP8 = (-1, -1), (1, -1), (1, 32)

_CONFIG_KEYS = ("quantization_config", "compression_config")
_SKIP_KEYS = ("modules_to_not_convert", "ignored_layers", "ignore", "exclude_modules", "exclude")
_CACHE_KEYS = ("kv_cache_scheme", "kv_cache_quant_algo")
_FOR_ANY_METHOD = "version producer provider dequantize packed_modules_mapping modules_to_convert"


@dataclass(frozen=True)
class Recipe:
    """None stands for what the config does not say."""

    block_size: tuple[int, int] | None = None
    scale_format: str | None = None
    is_static: bool | None = None
    targets: tuple[str, ...] = ()
    """Patterns of the layers that it is for, where a config has several recipes."""


@dataclass(frozen=True)
class Quantization:
    recipes: tuple[Recipe, ...] = (Recipe(),)
    skip: tuple[str, ...] = ()
    cache: dict[str, Any] = field(default_factory=dict)
    """The keys that tell a server how to quantize the KV cache."""
    content: dict[str, Any] = field(default_factory=dict)
    """The config as it was written."""
    on_load: Recipe = Recipe((128, 128), "fp32", False)
    """Its targets are stored names."""


def _scale_format(config: Section, key: str) -> str | None:
    word = config.word(key, "ue8m0", "e8m0", "float", "fp32", "float32", remedy="it is the scales' format")
    return word and ("ue8m0" if "e8m0" in word else "fp32")


def _fp8(config: Section) -> list[Recipe]:
    """DeepSeek's form, which transformers, Qwen, Mistral, AutoFP8 and Quark write too."""
    config.word("fmt", "e4m3", "e4m3fn", "float8_e4m3fn")
    config.word("qformat_weight", "fp8_e4m3")
    for key in ("expert_dtype", "store_dtype"):
        config.word(key, "fp8", "fp4", "mxfp4")
    schemes = ("dynamic", "static", PLAIN_STATE_DICT)
    scheme = config.word("activation_scheme", *schemes, remedy="it is that of the inputs' scales")
    recipe = Recipe(
        config.block("weight_block_size"),
        _scale_format(config, "scale_fmt"),
        {"static": True, "dynamic": False}.get(scheme or ""),
    )
    config.close(
        f"{_FOR_ANY_METHOD} weight_per_tensor act_per_tensor qscheme_act is_checkpoint_fp8_serialized export"
    )
    return [recipe]


def _mxfp8(config: Section) -> list[Recipe]:
    (recipe,) = _fp8(config)
    return [replace(recipe, block_size=recipe.block_size or MXFP8, scale_format="ue8m0")]


def _mxfp4(config: Section) -> list[Recipe]:
    config.close(_FOR_ANY_METHOD)
    return [Recipe()]


def _fbgemm(config: Section) -> list[Recipe]:
    # The bound clips outliers to spare the rest of a row. Without it nothing is clipped.
    config.close(f"{_FOR_ANY_METHOD} activation_scale_ub")
    return [Recipe(PER_CHANNEL)]


def _torchao(config: Section) -> list[Recipe]:
    types = config.section("quant_type")
    for name in types:
        types.section(name).word(
            "_type", "float8dynamicactivationfloat8weightconfig", "float8weightonlyconfig"
        )
    config.close(
        f"{_FOR_ANY_METHOD} quant_type_kwargs include_input_output_embeddings untie_embedding_weights"
    )
    return [Recipe()]


def _auto_round(config: Section) -> list[Recipe]:
    is_mx = config.word("data_type", "fp", "fp8", "mx_fp", "mx_fp8") in ("mx_fp", "mx_fp8")
    config.word("bits", "8")
    config.word("sym", "true")
    config.word("fmt", "e4m3")
    block = config.block("group_size") if isinstance(config.get("group_size"), list) else None
    block = config.block("weight_block_size") or block or (MXFP8 if is_mx else None)
    config.close(
        f"{_FOR_ANY_METHOD} packing_format autoround_version backend vllm_backend block_name_to_quantize "
        "extra_config activation_scheme act_bits act_data_type act_group_size act_sym act_dynamic iters "
        "nsamples seqlen batch_size lr minmax_lr gradient_accumulate_steps low_gpu_mem_usage scale_dtype "
        "enable_quanted_input enable_minmax_tuning enable_norm_bias_tuning amp model_free regex_config "
        "quant_block_list to_quant_block_names supported_types static_kv_dtype static_kv_granularity "
        "static_attention_dtype static_attention_granularity"
    )
    return [Recipe(block)]


_PRESETS = {
    "fp8": Recipe(PER_TENSOR, is_static=True),
    "fp8_dynamic": Recipe(PER_CHANNEL, is_static=False),
    "fp8_block": Recipe((128, 128), is_static=False),
    "mxfp8": Recipe(MXFP8, is_static=False),
}
_COMPRESSED_FORMATS = (
    *("float_quantized", "naive_quantized", "dense", "mixed_precision"),
    *("mxfp8_quantized", "mxfp4_pack_quantized"),
)


def _compressed_group(group: Section) -> Recipe:
    weights, inputs = group.section("weights"), group.section("input_activations")
    for tensors in (weights, inputs):
        tensors.word("type", "float")
        tensors.word("num_bits", "8", "8.0", "4")
        tensors.word("symmetric", "true")
        tensors.word("actorder", "weight", "static", "false", remedy="the columns must be in their own order")
    strategy = weights.word("strategy", "block", "channel", "tensor", "group")
    block_size = {"channel": PER_CHANNEL, "tensor": PER_TENSOR}.get(strategy or "")
    if strategy == "group" or (strategy is None and "group_size" in weights):
        block_size = (1, weights.width("group_size"))
    is_dynamic = inputs.flag("dynamic")
    recipe = Recipe(
        block_size or weights.block("block_structure"),
        _scale_format(weights.section("observer_kwargs"), "scale_fmt"),
        None if is_dynamic is None else not is_dynamic,
        group.names("targets"),
    )
    for tensors in (weights, inputs):
        tensors.close(
            "strategy group_size block_structure dynamic observer observer_kwargs scale_dtype zp_dtype"
        )
    group.word("format", *_COMPRESSED_FORMATS)
    group.close("output_activations")
    return recipe


def _check_transforms(config: Section) -> None:
    """Rotations that are folded into the weights are harmless. Those of activations must be run."""
    schemes = config.section("transform_config").section("config_groups")
    for name in schemes:
        for place in schemes.section(name).sections("apply"):
            remedy = "fp8blk does not transform activations at run time"
            place.word("location", "weight_input", "weight_output", remedy=remedy)


def _compressed_tensors(config: Section) -> list[Recipe]:
    groups, recipes = config.section("config_groups"), []
    for name in groups:
        if not isinstance(groups.get(name), list):
            # A group without weights is for the attention's own inputs.
            recipes += [_compressed_group(groups.section(name))] * bool(groups.section(name).get("weights"))
        elif name.lower() in _PRESETS:
            recipes.append(replace(_PRESETS[name.lower()], targets=groups.names(name)))
        else:
            raise groups.error(name.lower(), f"a scheme, or one of the presets {', '.join(_PRESETS)}")
    config.word("format", *_COMPRESSED_FORMATS)
    config.section("sparsity_config").word("format", "dense", remedy="fp8blk does not unpack sparse weights")
    _check_transforms(config)
    config.close(
        f"{_FOR_ANY_METHOD} quantization_status global_compression_ratio run_compressed "
        "use_optimized_inference attention_input_activations"
    )
    return recipes


_MODELOPT_BLOCKS = {
    "fp8": PER_TENSOR,
    "fp8_per_channel_per_token": PER_CHANNEL,
    "fp8_pb_wo": (128, 128),
    "fp8_pb": (128, 128),
    "fp8_block_scales": (128, 128),
    "mxfp8": MXFP8,
}


def _modelopt(config: Section) -> list[Recipe]:
    if "quantization" in config:
        recipes = _modelopt(inner := config.section("quantization"))
        config.close(_FOR_ANY_METHOD)
        return recipes if inner else []

    def recipe_of(settings: Section, *others: str) -> Recipe:
        algorithm = settings.word("quant_algo", *_MODELOPT_BLOCKS, *others)
        block_size, width = _MODELOPT_BLOCKS.get(algorithm or ""), settings.get("group_size")
        return Recipe((width, width) if block_size == (128, 128) and isinstance(width, int) else block_size)

    targets: dict[Recipe, list[str]] = {}
    for name in (layers := config.section("quantized_layers")):
        targets.setdefault(recipe_of(layer := layers.section(name)), []).append(name)
        layer.close()
    overall = recipe_of(config, "mixed_precision")
    # Its config_groups only repeat quant_algo.
    config.close(" ".join((_FOR_ANY_METHOD, "config_groups", *_SKIP_KEYS, *_CACHE_KEYS)))
    return [replace(recipe, targets=tuple(names)) for recipe, names in targets.items()] or [overall]


def _quark_layer(layer: Section, *targets: str) -> list[Recipe]:
    weight, inputs = layer.section("weight"), layer.section("input_tensors")
    for tensors in (weight, inputs):
        tensors.word("dtype", "fp8_e4m3", "fp4")
    scheme = weight.word("qscheme", "per_tensor", "per_channel", "per_block", "per_group")
    block_size = {"per_tensor": PER_TENSOR, "per_channel": PER_CHANNEL}.get(scheme or "")
    if scheme == "per_channel":
        weight.word("ch_axis", "0", "-2", remedy="a scale must be that of an output channel")
    elif scheme == "per_group":
        block_size = (1, weight.width("group_size"))
    block_size = block_size or weight.block("block_size")
    is_dynamic = inputs.flag("is_dynamic")
    for tensors in (weight, inputs):
        tensors.close(
            "qscheme ch_axis group_size block_size is_dynamic symmetric round_method scale_type scale_format "
            "scale_calculation_mode observer_cls mx_element_dtype qat_impl max_input_numel zero_point_type "
            "enable_buffer_reuse"
        )
    layer.close("output_tensors target_device")
    return [Recipe(block_size, None, None if is_dynamic is None else not is_dynamic, targets)] * bool(weight)


def _quark(config: Section) -> list[Recipe]:
    for algorithm in config.sections("algo_config"):
        # These change only the weights. A rotation may change the activations too.
        folded = ("awq", "gptq", "gptaq", "qronos", "smooth", "smoothquant", "autosmoothquant")
        algorithm.word("name", *folded, remedy="fp8blk does not transform activations at run time")
    recipes = _quark_layer(config.section("global_quant_config"))
    for key in ("layer_quant_config", "layer_type_quant_config"):
        for name in (layers := config.section(key)):
            recipes += _quark_layer(layers.section(name), name)
    config.close(
        f"{_FOR_ANY_METHOD} export quant_mode kv_cache_quant_config kv_cache_post_rope softmax_quant_spec "
        "log_severity_level"
    )
    return recipes


_METHODS: dict[str, Callable[[Section], list[Recipe]]] = {
    "fp8": _fp8,
    "deepseek_v4_fp8": _fp8,
    "mxfp8": _mxfp8,
    "mxfp4": _mxfp4,
    "gpt_oss_mxfp4": _mxfp4,
    "compressed_tensors": _compressed_tensors,
    "fbgemm_fp8": _fbgemm,
    "quark": _quark,
    "torchao": _torchao,
    "auto_round": _auto_round,
    "modelopt": _modelopt,
    "modelopt_mxfp8": _modelopt,
    "modelopt_mixed": _modelopt,
}


def _on_load(config: Section) -> Recipe:
    block_size, scale_format = config.block("block_size"), _scale_format(config, "scale_fmt")
    recipe = Recipe(block_size or (128, 128), scale_format or "fp32", False, config.names("weights"))
    config.close()
    return recipe


def _parse(path: Path, name: str, content: Any) -> Quantization:
    config = Section(path, name, content)
    if wrapped := config.get("quantization_config"):  # as early releases of compressed-tensors wrote it
        config.word("quant_method", "compressed_tensors")
        _compressed_tensors(config)
        return _parse(path, f"{name}.quantization_config", wrapped)
    inner = config.section("quantization") or config
    method = config.word("quant_method", *_METHODS)
    if method is None:
        method = (
            "modelopt"
            if "quant_algo" in inner
            else "compressed_tensors"
            if "config_groups" in config
            else "fp8"
        )
    elif method == "fp8" and "autoround_version" in config:
        method = "auto_round"
    skip = inner.names(*_SKIP_KEYS)
    cache = {key: value for key in _CACHE_KEYS if (value := inner.get(key))}
    if method == "quark" and config.section("export").get("kv_cache_group"):
        cache["kv_cache_quant_algo"] = "FP8"
    on_load = _on_load(config.section(ON_LOAD))
    return Quantization(tuple(_METHODS[method](config)) or (Recipe(),), skip, cache, content, on_load)


def pop_quantization(config: dict[str, Any]) -> list[tuple[str, Any]]:
    """Remove from the content of a config.json what it says of quantization."""
    return [
        (key, content)
        for owner in (config, config.get("text_config"))
        if isinstance(owner, dict)
        for key in list(owner)
        if key.lower() in _CONFIG_KEYS and (content := owner.pop(key))
    ]


def read_config(folder: Path) -> tuple[dict[str, Any], Quantization]:
    """The content of config.json without its quantization, and that."""
    config = read_json(folder / CONFIG)
    found = [_parse(folder / CONFIG, *item) for item in pop_quantization(config)]
    if not found and (path := folder / MODELOPT_CONFIG).is_file():
        found = [_parse(path, path.stem, read_json(path))]
    return config, found[0] if found else Quantization()
