"""Flat expression graphs: their ops, lowering from PyTensor, derivatives and evaluators."""
