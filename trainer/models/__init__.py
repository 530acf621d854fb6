"""Built-in models, and the adapter for Keras."""
