"""A model's variables: found, packed into groups, sharded, saved and restored."""
