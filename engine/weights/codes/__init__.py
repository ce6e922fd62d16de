"""Checks and reads the codes and scales of quantised checkpoints, and changes none of them."""
