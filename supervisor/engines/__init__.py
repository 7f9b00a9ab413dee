"""What each kind of server means."""
