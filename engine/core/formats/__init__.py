"""The formats in which a matrix can be held in memory: their sizes and costs, with no torch.

`engine.weights.formats` has the other half of each format, which loads and multiplies.
"""
