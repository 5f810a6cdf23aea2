"""The word of options that `fp8blk.config` passes to the ops."""

from torch.utils._python_dispatch import TorchDispatchMode

AMBIENT, NATIVE, CUTLASS, BATCH_INVARIANT, ONE_SM = -1, 1, 2, 1 << 4, 1 << 8


class OptionsSeen(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.words = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.words.append((kwargs or {}).get("options", AMBIENT))
        return func(*args, **kwargs or {})
