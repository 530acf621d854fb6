"""Where a model's variables live, and how a step reads them."""
