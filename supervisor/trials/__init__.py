"""Bench and tune: start a unit's real server with some flags changed, run a fixed workload, measure."""
