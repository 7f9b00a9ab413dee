"""From llama-swap's YAML to our TOML."""
