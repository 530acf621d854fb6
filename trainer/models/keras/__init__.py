"""What KerasModel is made of. Importing any of it loads Keras."""
