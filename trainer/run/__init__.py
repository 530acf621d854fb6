"""One run's facts: its directory, settings, job, events and progress."""
