"""One algorithm a file; each turns a model into a `Fit`."""
