"""All that differs between the CPU and CUDA."""
