"""Which rows of the n-gram tables each token looks up. Training has fixed every step of this."""

import itertools
import math
from pathlib import Path

import numpy as np
import torch
from tokenizers import Regex, Tokenizer, normalizers
from torch import Tensor

from .config import TextConfig
from .history import Step

_SEED_PER_LAYER = 10007


def compressed_ids(tokenizer: Tokenizer) -> list[int]:
    """A number for each token. Tokens share one if they differ only in case, accents or spaces."""
    fold = normalizers.Sequence(
        [
            normalizers.NFKC(),
            normalizers.NFD(),
            normalizers.StripAccents(),
            normalizers.Lowercase(),
            normalizers.Replace(Regex(r"[ \t\r\n]+"), " "),
        ]
    )
    strip = normalizers.Strip()

    def spelling(token: int) -> str:
        text = tokenizer.decode([token], skip_special_tokens=False)
        if "\N{REPLACEMENT CHARACTER}" in text:  # part of a character's bytes
            return str(tokenizer.id_to_token(token))
        folded = fold.normalize_str(text)
        # Training shielded a lone space as U+E000, and so made a space of that character too.
        return folded if folded == " " else strip.normalize_str(folded).replace("\ue000", " ") or text

    numbers: dict[str, int] = {}
    return [numbers.setdefault(spelling(token), len(numbers)) for token in range(tokenizer.get_vocab_size())]


def bucket_sizes(config: TextConfig) -> Tensor:
    """`[tables, n-gram lengths, heads]`: the primes from `engram_vocab_size` on."""
    numbers = itertools.count(max(config.engram_vocab_size, 2))
    primes = (n for n in numbers if all(n % divisor for divisor in range(2, math.isqrt(n) + 1)))
    shape = len(config.engram_layer_ids), config.engram_max_ngram_size - 1, config.engram_n_heads
    return torch.tensor(list(itertools.islice(primes, math.prod(shape))), device="cpu").view(shape)


def _read_tokenizer(path: Path) -> Tokenizer:
    if not path.is_file():
        raise FileNotFoundError(
            f"{path} is missing, and DeepSeek V4.1 hashes its n-grams by the tokenizer's vocabulary; "
            "copy the file from the published model"
        )
    try:
        return Tokenizer.from_file(str(path))
    except Exception as error:  # tokenizers has no class of its own
        raise ValueError(f"{path}: not a tokenizer: {error}") from None


class NgramHasher:
    """It works on the CPU, where the tables are."""

    def __init__(self, config: TextConfig, tokenizer_file: Path) -> None:
        ids, size = compressed_ids(_read_tokenizer(tokenizer_file)), config.engram_compressed_vocab_size
        if len(set(ids)) != size:
            raise ValueError(
                f"{tokenizer_file}: has {len(set(ids))} tokens that differ once normalized, expected {size} "
                "from engram_compressed_vocab_size; the n-gram tables need the tokenizer of their training"
            )
        self.pad = ids[config.engram_pad_token_id]
        self.ids = torch.tensor(ids + [self.pad] * (config.vocab_size - len(ids)), device="cpu")
        self.layers, self.primes = list(config.engram_layer_ids), bucket_sizes(config)
        ends = self.primes.flatten(1).cumsum(1)
        if any(end > rows for end, rows in zip(ends[:, -1], config.engram_num_embeddings, strict=True)):
            raise ValueError(
                f"{tokenizer_file.parent}: engram_num_embeddings is {list(config.engram_num_embeddings)}, "
                f"expected {ends[:, -1].tolist()} from engram_vocab_size"
            )
        self.starts = ends - self.primes.flatten(1)
        bound = np.iinfo(np.int64).max // size // 2  # so that no product overflows
        draws = [
            np.random.default_rng(_SEED_PER_LAYER * layer).integers(bound, size=config.engram_max_ngram_size)
            for layer in self.layers
        ]
        self.multipliers = torch.from_numpy(2 * np.stack(draws) + 1)

    def __call__(self, tokens: Tensor, step: Step) -> dict[int, Tensor]:
        """Rows `[B, T, n-gram lengths * heads]`, by layer."""
        longest = self.multipliers.shape[1]
        ids = step.after_recent("n-grams", self.ids[tokens][..., None], longest - 1, self.pad)
        products = ids.unfold(1, longest, 1).flip(3) * self.multipliers  # the newest token first
        hashes = torch.stack(list(itertools.accumulate(products.unbind(3), torch.bitwise_xor))[1:], 3)
        rows = (hashes[..., None] % self.primes).flatten(3) + self.starts
        return dict(zip(self.layers, rows.unbind(2), strict=True))
