"""Says what looks wrong with a run that works: its data, or its result."""
