"""Speculation: its acceptance on real weights, and its speed on a GPU."""
