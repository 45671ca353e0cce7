"""`load`, `Model` and `CompiledModel`. The `nnjit` package re-exports them."""
