"""Converts between text and token ids, and finds stop strings in generated text."""
