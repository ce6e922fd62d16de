"""Which replica takes a request, and when. Nothing here waits or reads a clock, so it can be simulated."""
