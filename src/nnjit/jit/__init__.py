"""The disk cache, and the loader that makes compiled code executable. Neither needs LLVM."""
