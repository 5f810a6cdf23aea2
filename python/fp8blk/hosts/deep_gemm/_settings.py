"""DeepGEMM's settings. As there, they hold for the whole process, and only for this package's functions."""

import operator
from dataclasses import dataclass

import torch

from ... import _config

_H100_SMS = 132


@dataclass
class _Settings:
    num_sms: int = 0  # all
    pdl: bool = False
    alignment: int = 128


settings = _Settings()


def options_word() -> int:
    """An op's `options`, under both these settings and `fp8blk.config`."""
    return _config.word_with_at_most(settings.num_sms) if settings.num_sms else _config.state.options


def _device_sms() -> int | None:
    return torch.cuda.get_device_properties().multi_processor_count if torch.cuda.is_available() else None


def get_num_sms() -> int:
    """The most SMs that a product occupies: what was set, or all of the GPU's. Without one, an H100's."""
    return settings.num_sms or _device_sms() or _H100_SMS


def set_num_sms(num_sms: int) -> None:
    """Limit the SMs that a product occupies, or with 0 lift the limit. A smaller one in `config` wins."""
    most = _device_sms() or _config.MAX_NUM_SMS
    if not 0 <= operator.index(num_sms) <= most:
        raise ValueError(
            f"deep_gemm.set_num_sms: num_sms is {num_sms}, expected 0 to {most}; 0 is all of them"
        )
    settings.num_sms = 0 if num_sms == most else int(num_sms)


def get_pdl() -> bool:
    """What `set_pdl` was last given."""
    return settings.pdl


def set_pdl(enabled: bool) -> None:
    """Changes no launch: fp8blk's kernels always overlap their start with the kernel before them."""
    settings.pdl = bool(enabled)
