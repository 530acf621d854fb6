"""How a run is doing, for people, for programs and for Prometheus."""
