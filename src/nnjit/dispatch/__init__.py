"""Finds, loads or compiles the executable for the inputs of each run, and runs host operators between stages."""
