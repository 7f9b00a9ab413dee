"""The machine: child processes, their sockets, GPU memory and systemd."""
