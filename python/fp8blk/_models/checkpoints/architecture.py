"""The model that a config describes, built on the meta device."""

import copy
import json
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

from ..._ops import expectations as expect
from .. import layer_choice
from ..deepseek_v41.config import DeepseekV41Config
from .files import CONFIG, read_json
from .parameters import Parameters
from .recipes import pop_quantization


def _named_class(architectures: Any) -> Any:
    named = getattr(transformers, str(architectures[0]), None) if architectures else None
    return named if isinstance(named, type) and issubclass(named, transformers.PreTrainedModel) else None


def _own_class(model_type: Any) -> Any:
    """Our model of that type, unless transformers has one. A server may register just a config with it."""
    if model_type != DeepseekV41Config.model_type or model_type in CONFIG_MAPPING_NAMES:
        return None
    from ..deepseek_v41.model import DeepseekV41ForCausalLM

    return DeepseekV41ForCausalLM


def model_keywords(model: Any, folder: Path) -> dict[str, Any]:
    """What a model of the same class takes from the folder beside its config and its weights."""
    if type(model) is not _own_class(model.config.model_type):
        return {}
    from ..deepseek_v41.folder import Folder

    return {"folder": Folder(folder, model.config)}


def make_config(
    path: Path, content: dict[str, Any], model_class: Any = None, **kwargs: Any
) -> tuple[Any, dict[str, Any]]:
    """transformers' config for the content of the file at `path`, and the keywords that are not for it."""
    model_type = content.get("model_type")
    config_class = getattr(model_class, "config_class", None)
    if not model_type or getattr(config_class, "model_type", None) != model_type:
        config_class = getattr(_own_class(model_type), "config_class", None)
    if not config_class and not (isinstance(model_type, str) and model_type in transformers.CONFIG_MAPPING):
        # A model may have a type of its own and another's architecture, which is what servers go by.
        if (named := _named_class(content.get("architectures"))) is None:
            raise ValueError(
                f"{path}: model_type is {json.dumps(model_type)}, which transformers "
                f"{transformers.__version__} has no model for, and fp8blk runs no code from a checkpoint; "
                "pass fp8blk.from_pretrained a model_class of that type, or try a later transformers"
            )
        content = {key: value for key, value in content.items() if key != "auto_map"}
        content["model_type"] = named.config_class.model_type
    with tempfile.TemporaryDirectory() as folder:  # AutoConfig reads only files
        Path(folder, CONFIG).write_text(json.dumps(content))
        try:
            return (config_class or transformers.AutoConfig).from_pretrained(
                folder, trust_remote_code=False, return_unused_kwargs=True, **kwargs
            )
        except Exception as error:  # each model validates in its own way
            raise ValueError(f"{path}: {' '.join(str(error).split())}") from error


def keys_left_out(config: Any, content: dict[str, Any]) -> dict[str, Any]:
    """What transformers took from a config file and would not write again. Servers may still need it."""
    if content.get("model_type") != type(config).model_type:
        return {}
    written = {*config.to_dict(), "torch_dtype"}
    return {key: value for key, value in content.items() if key not in written and not key.startswith("_")}


def put_back(model: Any, keys: dict[str, Any]) -> None:
    """Adds those to the model's config, unless they would undo a change that was made to it since."""
    for key in keys:
        vars(model.config).pop(key, None)
    content = json.loads(model.config.to_json_string())
    pop_quantization(content)
    before, after = (
        make_config(Path(CONFIG), each, type(model))[0].to_dict() for each in (content, content | keys)
    )
    if all(value == after.get(key) for key, value in before.items() if not key.startswith("_")):
        vars(model.config).update(keys)


def make_skeleton(path: Path, config: Any, model_class: Any = None) -> Any:
    """`model_class` is a model class or an auto class, and by default the one that the config names."""
    if isinstance(config, DeepseekV41Config):
        own_class = _own_class(config.model_type)
        if model_class not in (None, own_class, transformers.AutoModelForCausalLM):
            raise ValueError(
                f"{path}: fp8blk has {config.model_type} only as a causal language model, and transformers "
                f"{transformers.__version__} not at all; leave out model_class"
            )
        model_class = own_class
    model_class = model_class or _named_class(config.architectures) or transformers.AutoModelForCausalLM
    is_auto = hasattr(model_class, "_model_mapping")
    if not is_auto and not (
        isinstance(model_class, type) and issubclass(model_class, transformers.PreTrainedModel)
    ):
        raise ValueError(
            f"fp8blk.from_pretrained: model_class is {model_class!r}, expected a class of transformers "
            "such as AutoModel or LlamaForSequenceClassification"
        )
    config = copy.deepcopy(config)
    if not is_auto and not isinstance(config, model_class.config_class or object):
        if isinstance(config.get_text_config(), model_class.config_class):
            config = config.get_text_config()
        elif model_class.__name__ not in (config.architectures or ()):  # several types may share one class
            raise ValueError(
                f"{path}: model_type is {config.model_type}, which {model_class.__name__} is not for"
            )
    config._attn_implementation = "eager"  # others may load kernels
    dtype = config.dtype if config.dtype in expect.FLOAT_DTYPES else torch.bfloat16
    try:
        with torch.device("meta"):
            if is_auto:
                return model_class.from_config(config, dtype=dtype, trust_remote_code=False)
            return model_class._from_config(config, dtype=dtype)
    except Exception as error:
        keys = [key for key, value in config.to_dict().items() if (value,) == error.args]
        reason = f"it does not know {keys[0]} {error.args[0]!r}" if keys else repr(error)
        raise ValueError(f"{path}: transformers cannot build the model from it: {reason}") from error


def _in_dtype_of_input(_: Any, inputs: tuple[torch.Tensor, ...], result: torch.Tensor) -> torch.Tensor:
    return result.to(inputs[0].dtype)


def keep_dtype_through_norms(model: Any) -> None:
    """In transformers 5.17 and 5.19, DeepSeek V4's norms give float32, which its next layer refuses."""
    for module in model.modules():
        if type(module).__name__ == "DeepseekV4RMSNorm":
            module.register_forward_hook(_in_dtype_of_input)


def config_for(skeleton: Any, config: Any) -> Any:
    """`config`, or its part for text if the model is only that."""
    return config if isinstance(config, type(skeleton.config)) else config.get_text_config()


def weight_shapes(path: Path) -> list[tuple[int, ...]]:
    """Each `(N, K)` among the matrices that `convert` would quantize in the model of this config file."""
    content = read_json(path)
    pop_quantization(content)
    model = make_skeleton(path, make_config(path, content)[0])
    layers = Parameters(model).layers
    chosen = layer_choice.choose(model, None, (), (128, 128)).names
    return list(dict.fromkeys(matrix.shape[-2:] for layer in chosen for matrix in layers[layer]))
