"""The timing method and the peers' adapters, for `fp8blk bench` and the repository's benchmarks."""
