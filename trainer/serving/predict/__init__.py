"""The `predict` command: rows in, through an export, and rows out."""
