"""Reads the `quantization_config` of each `quant_method` into rules. Every key is understood or refused."""
