"""Convolution by Winograd's minimal filtering: transform the input, multiply plane by plane, and transform back."""
