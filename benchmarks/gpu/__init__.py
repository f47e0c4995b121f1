"""The stages of gpu_check.py, and the compiler's check that needs no GPU."""
