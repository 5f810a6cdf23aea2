"""The vLLM plugin. `needs` says what it asks of vLLM, and `hooks` installs it."""
