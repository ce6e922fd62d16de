"""A soak test: a long mixed load with faults, which checks for lost responses and for leaks."""
