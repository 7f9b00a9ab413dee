"""The commands `llama-supervisor` and `supervisorctl`."""
