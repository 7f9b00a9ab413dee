"""Stands in for a ComfyUI that sleeps, and for the processes before the one that runs."""
