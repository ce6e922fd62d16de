"""`headrace bench`: the engine measured against its physical limits."""
