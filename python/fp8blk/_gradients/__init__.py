"""Backward passes: those of `linear` and `moe` on frozen weights, and the steps that `training` shares.

They call ops through `torch.ops`, and hand on the forward pass's `options`: autograd runs them in a thread
of its own, outside the caller's `config` block.
"""
