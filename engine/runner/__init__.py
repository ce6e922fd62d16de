"""Runs a step: batch building, the forward pass and sampling."""
