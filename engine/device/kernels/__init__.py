"""Triton kernels. Each has a counterpart in plain torch in `engine.device.reference`.

A "program" is one instance of a kernel in its launch grid, as in Triton's manual. Arguments that end in
`_ptr` are pointers, and those in capitals are fixed at compile time. Strides count elements.
"""
