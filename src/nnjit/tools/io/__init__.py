"""Reading and writing data: input files, labels, model metadata and report formats."""
