"""StableHLO's operations, as https://openxla.org/stablehlo/spec defines them. Parameters have that page's names."""
