"""Reading tables as people and programs save them, and working out what their columns are."""
