"""Runs the real router, queue and scheduler in simulated time, with the cost model in place of a GPU."""
