"""TFRecord files: splitting them into records, and the Examples in those."""
