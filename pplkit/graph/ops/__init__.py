"""One record for each op, beside the function that builds and simplifies its nodes.

The ops are defined in terms of each other, as the derivative of a gather is a sum. So these
modules import each other whole, and look names up only when they are called.
"""
