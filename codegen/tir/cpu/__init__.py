"""The calling convention and the instructions of CPU kernels."""
