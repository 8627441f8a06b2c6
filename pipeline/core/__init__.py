"""Pure functions and small networks."""
