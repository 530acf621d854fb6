"""The step loop, the sessions that it runs in, and its observers."""
