"""Servers for what cannot run in a test, or for faults that the real program cannot be made to show."""
