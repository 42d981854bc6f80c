"""Nodes as numbers: on NumPy for batches, or on one compiled kernel for a point at a time."""
