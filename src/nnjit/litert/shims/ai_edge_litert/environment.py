"""nnjit's replacement for `ai_edge_litert.environment`."""

from nnjit.litert import Environment, EnvironmentOptions, LogSeverity

__all__ = ["Environment", "EnvironmentOptions", "LogSeverity"]
