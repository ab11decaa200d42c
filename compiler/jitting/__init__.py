"""Compiles Python code as it is called: `jit`, and the backend of `torch.compile`."""
