"""The timings that `make bench` runs."""
