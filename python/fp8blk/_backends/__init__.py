"""The implementations that an op can run on, and the choice among them."""
