"""llama-server: its flags, its log and its crashes."""
