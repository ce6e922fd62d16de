"""Computes experts on the CPU, straight from host RAM. Numba compiles this code when an engine starts.

From the bottom up: `simd` and `system` give Numba vectors, atomics and system calls. `products` multiplies
by each format, and `tasks` makes an expert of that. `jobs` divides a layer's experts among threads, and
`pool` starts and stops those.
"""
