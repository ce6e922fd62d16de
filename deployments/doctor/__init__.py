"""Says what limits a running deployment, or would limit one on this host."""
