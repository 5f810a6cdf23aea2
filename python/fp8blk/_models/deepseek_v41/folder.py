"""What the model takes from its folder beside the weights, and writes again when it is saved."""

import json
from pathlib import Path
from typing import Any

from ..checkpoints.files import CONFIG
from .config import DeepseekV41Config
from .hashing import NgramHasher

_TOKENIZER = "tokenizer.json"


def _meaning(config_file: bytes) -> dict[str, Any]:
    content = json.loads(DeepseekV41Config(**json.loads(config_file)).to_json_string(use_diff=False))
    del content["text_config"]["dtype"]  # transformers copies the model's there
    return content


class Folder:
    def __init__(self, path: Path, config: DeepseekV41Config) -> None:
        text = config.text_config
        self.hasher = NgramHasher(text, path / _TOKENIZER) if text.engram_layer_ids else None
        self._config = (path / CONFIG).read_bytes()
        files = (path / name for name in (_TOKENIZER, "tokenizer_config.json"))
        self._tokenizer = {file.name: file.read_bytes() for file in files if file.is_file()}

    def complete(self, saved: Path) -> None:
        """Adds the tokenizer, without which the weights are useless, and spells the config as it was read."""
        for name, content in self._tokenizer.items():
            if not (saved / name).exists():
                (saved / name).write_bytes(content)
        if _meaning((saved / CONFIG).read_bytes()) == _meaning(self._config):
            (saved / CONFIG).write_bytes(self._config)
