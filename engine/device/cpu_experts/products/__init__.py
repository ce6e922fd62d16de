"""Multiplies inputs by a band of an expert's matrix, with a module for each format of weights.

Every weight is decoded exactly, and the sums are in float32.
"""
