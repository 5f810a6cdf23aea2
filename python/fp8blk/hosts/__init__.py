"""Adapters that put the FP8 layers of other programs on the ops of fp8blk."""
