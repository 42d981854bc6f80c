"""Fits, marginals and checks as data."""
