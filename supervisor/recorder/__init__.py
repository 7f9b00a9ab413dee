"""The history of requests, events and GPU samples, and what can be learned from it."""
