"""A PyMC model as a log density, its changes of coordinates, and the comparison with PyMC."""
