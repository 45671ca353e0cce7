"""Neural network operators, composed from primitives and shared by all importers."""
