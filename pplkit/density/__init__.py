"""The model as numbers: log density, derivatives, batches and transforms."""
