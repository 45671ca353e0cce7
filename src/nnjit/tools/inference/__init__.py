"""Running a model on files, and decoding its outputs."""
