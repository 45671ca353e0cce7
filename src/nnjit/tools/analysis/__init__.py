"""Inspecting, profiling, comparing and benchmarking a model."""
