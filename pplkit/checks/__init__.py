"""Judging only: error measures, and diagnostics of chains, weights and modes."""
