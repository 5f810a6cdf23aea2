"""Hugging Face checkpoints. Importing these modules needs the extra `fp8blk[models]`."""
