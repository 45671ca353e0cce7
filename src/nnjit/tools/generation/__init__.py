"""Text generation with a decoder language model."""
