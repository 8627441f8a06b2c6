"""A simulated notification problem, whose true policy values can be computed."""
