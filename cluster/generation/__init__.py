"""Turns a prompt or chat into an engine request, and engine output into a response.

Every HTTP API and the offline `LLM` class go through this package.
"""
