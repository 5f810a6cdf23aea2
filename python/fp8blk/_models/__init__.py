"""Whole models: which layers to convert, converting them, and their checkpoints."""
