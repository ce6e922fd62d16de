"""Turns logits into tokens and logprobs, on the device."""
