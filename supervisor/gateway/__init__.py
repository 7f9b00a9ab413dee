"""The inference proxy."""
