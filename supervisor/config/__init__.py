"""From TOML to frozen, validated specs."""
