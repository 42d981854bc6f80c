"""Predictions: the law of new rows in a longer model, given the rows that were fitted."""
