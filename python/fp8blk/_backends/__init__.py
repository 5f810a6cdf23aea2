"""The implementations that an op can run on. `interface.py` says what one is, and `choice.py` picks one."""
