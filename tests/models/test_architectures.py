"""The main families, through every way to FP8. `make test-architectures` runs all that transformers has."""

import pytest

from support.architectures import check
from support.small_configs import SIZES

FAMILIES = [
    "deepseek_v3",
    "deepseek_v4",
    "falcon",
    "gemma3",
    "gemma4_text",
    "glm4_moe",
    "gpt2",
    "gpt_oss",
    "hrm_text",
    "jamba",
    "llama",
    "llama4_text",
    "longt5",
    "mamba",
    "mixtral",
    "nemotron_h",
    "qwen3_5_moe",
    "qwen3_moe",
    "qwen3_vl_moe",
    "rwkv",
]


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("model_type", FAMILIES)
def test_most_of_the_model_becomes_fp8_alike_in_every_way(model_type, size, tmp_path):
    if size == "ragged" or model_type in ("hrm_text", "llama4_text"):
        pytest.importorskip("compressed_tensors")
    outcome = check(model_type, size, tmp_path)
    assert outcome.share > 0.5 and outcome.their_refusal is None
