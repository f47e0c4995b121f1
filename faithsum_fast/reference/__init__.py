"""The methods in plain transformers: the tests' oracle, and the peer of the profiler and the benchmarks."""
