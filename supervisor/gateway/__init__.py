"""The inference proxy. Requests go from routes.py to exchange.py, and replies from source.py to client_stream.py."""
