"""The STABLEHLO_* operators, other than those in `control`. Importing the package registers them."""

from nnjit.tflite.operators.stablehlo import contraction, elementwise, movement, regions

__all__ = ["contraction", "elementwise", "movement", "regions"]
