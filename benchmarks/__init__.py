"""Measurements that compare Headrace with other software. Run each with `python -m`."""
