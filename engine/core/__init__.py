"""Plain data that every other part shares. Nothing here imports torch."""
