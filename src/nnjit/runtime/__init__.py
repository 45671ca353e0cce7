"""Loads and runs artifacts. It imports no compiler code."""
