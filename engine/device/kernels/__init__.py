"""Triton kernels. Each has a plain counterpart in `engine.device.reference`."""
