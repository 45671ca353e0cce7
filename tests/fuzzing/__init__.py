"""Hypothesis strategies, and the property tests that use them. `make fuzz` runs those at length."""
