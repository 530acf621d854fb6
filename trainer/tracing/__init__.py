"""Runs a model's Python code to make a graph, and inspects and rewrites that graph."""
