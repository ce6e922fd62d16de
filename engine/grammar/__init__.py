"""Constrains responses to a grammar."""
