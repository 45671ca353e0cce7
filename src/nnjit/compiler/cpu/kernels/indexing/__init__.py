"""Primitives with data-dependent addressing."""
