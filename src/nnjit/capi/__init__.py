"""NNAPI's C API and a LiteRT external delegate, as shared libraries that call back into nnjit."""
