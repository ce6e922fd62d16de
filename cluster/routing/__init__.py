"""Decides which replica takes a request, and when.

Nothing here waits or reads a clock, so the benchmarks can run it in simulated time.
"""
