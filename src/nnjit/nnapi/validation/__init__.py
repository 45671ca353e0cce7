"""Validation of NNAPI operands, operations and graphs."""
