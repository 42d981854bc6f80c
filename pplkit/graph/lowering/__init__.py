"""From PyTensor's graphs to nodes."""
