"""One decoder, and the model families as data."""
