"""What the benchmarks share: articles, the machine's rates, the floor, and a run's file, table and chart."""
