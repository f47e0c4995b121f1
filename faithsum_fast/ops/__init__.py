"""Operators. Each checks its arguments, then runs the C++ kernel, the Triton kernel or its PyTorch twin."""
