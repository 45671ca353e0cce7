"""LLVM IR as text, instruction selection for vectors, object emission and linking."""
