"""Turns a model's shape, the hardware and the settings into a plan, and predicts its speed.

Start at `planner.py`.
"""
