"""Where the mass is: modes, tails and starts."""
