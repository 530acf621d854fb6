"""Ways to start a cluster: on this machine, or through a platform's launch files."""
