"""Makers of model files. Each has a `write(output)`; tools.py calls it once and caches the result."""
