"""Readings of the graphics cards."""
