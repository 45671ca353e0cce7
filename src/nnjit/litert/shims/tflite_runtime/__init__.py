"""nnjit's replacement for `tflite_runtime`. `nnjit.litert.install` makes it importable."""

__version__ = "2.14.0+nnjit"  # the package's last release
