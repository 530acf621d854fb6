"""Each host's cache of decoded rows."""
