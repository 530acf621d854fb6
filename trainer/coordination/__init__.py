"""How tasks learn of each other's health and of the job's end, through the run's directory."""
