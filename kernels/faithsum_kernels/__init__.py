"""The Triton kernels of faithsum_fast. Arguments are checked, and formulas given, in faithsum_fast.ops."""
