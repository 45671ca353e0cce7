"""From a program to an artifact: tracing, passes, and code generation. A warm start imports none of this."""
