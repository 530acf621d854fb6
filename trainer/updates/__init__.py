"""The update rules. No code outside this package asks which one is in use."""
