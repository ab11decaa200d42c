"""The calling convention and the syntax of OpenCL kernels."""
