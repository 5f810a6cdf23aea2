"""fp8blk against its peers. Run `python -m benchmarks --help` from the repository's root."""
