"""Errors, limits, locks and other utilities that every layer uses."""
