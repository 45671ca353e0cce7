"""What the importers share: the operator registry, the node base classes and the result adapter."""
