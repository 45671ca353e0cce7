"""Matrix products, and convolutions as matrix products."""
