"""The tasks of a job: who they are, how they are found, and their servers."""
