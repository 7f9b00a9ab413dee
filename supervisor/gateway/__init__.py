"""The inference proxy. A request goes from routes.py to exchange.py, and its reply from source.py to sinks.py."""
