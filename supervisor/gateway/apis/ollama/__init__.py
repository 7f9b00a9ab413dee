"""Ollama's API, which no server of ours speaks: `requests.py` translates one way, and `replies.py` the other."""
