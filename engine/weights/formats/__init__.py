"""For each weight format, the method object that loads a matrix in it and views its memory.

`engine.core.formats` has the formats' sizes and costs. To add a format, subclass `WeightFormat`
and `WeightMethod`, and list the pair in `registry.py`.
"""
