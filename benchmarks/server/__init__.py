"""Races a real vLLM engine with the plugin against the same engine without it."""
