"""Errors, each with the exit code that the command line gives it."""

import difflib
import re
from collections.abc import Iterable


class TrainerError(Exception):
    """Training failed."""

    exit_code = 1


class ConfigError(TrainerError):
    """The config, cluster or storage is unusable."""

    exit_code = 2


class DataError(TrainerError):
    """The data is unusable."""

    exit_code = 2


class Diverged(TrainerError):
    """The loss is no longer finite."""


class Held(TrainerError):
    """A gate has rejected a part or held an export. All the rest is done."""

    exit_code = 3


class PeerLost(TrainerError):
    """Another task was lost or never came. Restarting this one may help."""

    exit_code = 200

    @classmethod
    def restart(cls, reason: str) -> "PeerLost":
        return cls(f"{reason} Restart this task, and the job will go on.")


class StorageOutage(TrainerError):
    """The storage has failed for long, in a way that may pass."""

    exit_code = 200


class Replaced(TrainerError):
    """Another process has taken this task's place."""

    exit_code = 200


class Stopped(TrainerError):
    """A signal stopped this task."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.exit_code = 128 + signal_number


def suggestion(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, or nothing when none is near."""
    nearest = difflib.get_close_matches(name, list(known), n=1)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def sentences(lines: Iterable[str]) -> str:
    """Some sentences as an indented list, to follow a colon."""
    return "".join(f"\n  {line}." for line in lines)


def gist(message: str) -> str:
    """One of TensorFlow's messages, without the stack at which the op was built."""
    text = re.sub(r"(?s)^.*?Detected at node.*?\nNode: '[^\n]*'\n", "", message)
    text = re.split(r"\n\s*(?:Original stack trace|Additional GRPC error)", text)[0]
    return " ".join(text.replace("Graph execution error:", "").split())
