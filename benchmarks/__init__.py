"""Speed and scale, measured beside the peers in one run. Use `make bench`."""
