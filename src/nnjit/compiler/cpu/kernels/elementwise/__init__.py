"""Elementwise expressions over strided tensors."""
