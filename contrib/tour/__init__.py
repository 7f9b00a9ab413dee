"""What contrib/demo runs."""
