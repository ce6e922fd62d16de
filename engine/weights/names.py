"""Checkpoints' other names for the modules and tensors of a text model. This module needs no torch."""

_RENAMED = {
    "language_model.": "",
    "model.mtp.": "mtp.",
    # Some quantised Gemma 4 checkpoints have this.
    ".moe.experts": ".experts",
    # Granite has names of its own for its stacked experts.
    "block_sparse_moe.input_linear.weight": "block_sparse_moe.experts.gate_up_proj",
    "block_sparse_moe.output_linear.weight": "block_sparse_moe.experts.down_proj",
}


def standard_name(name: str) -> str:
    for old, new in _RENAMED.items():
        name = name.replace(old, new)
    return name
