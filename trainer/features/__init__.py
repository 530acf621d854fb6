"""A table's columns, and how their cells become the features that a model gets."""
