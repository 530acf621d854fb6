"""A model's variables: packed into groups, sharded, saved and restored."""
