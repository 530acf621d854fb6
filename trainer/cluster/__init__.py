"""The tasks of a job: who they are, how they are found, and their servers."""

from trainer.cluster.topology import TaskSpec

__all__ = ["TaskSpec"]
