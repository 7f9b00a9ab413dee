"""Carries out core's decisions with engines and the host."""
