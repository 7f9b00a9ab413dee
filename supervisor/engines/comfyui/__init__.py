"""ComfyUI: how to start it, what its routes mean, and how to read its queue and its history."""
