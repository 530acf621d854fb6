"""What the server refuses, and with which HTTP status."""

import logging
from http import HTTPStatus

from trainer.errors import DataError

_log = logging.getLogger(__name__)
MOST_BYTES = 16 << 20
MOST_ROWS = 10_000
# Of one input, once its lists are padded.
MOST_VALUES = 1 << 22
# Rows times `top`.
MOST_RECOMMENDED = 1 << 18
MOST_QUEUED_REQUESTS, MOST_QUEUED_ROWS = 1024, 1 << 16
# For a request to arrive, to wait for its turn, to be computed, or to be answered on SIGTERM.
PATIENCE_SECS = 30.0


class Refusal(Exception):
    """A request gets no answer. The message tells its sender why."""

    def __init__(self, status: HTTPStatus, message: str) -> None:
        super().__init__(message)
        self.status = status

    @classmethod
    def of(cls, error: Exception) -> "Refusal":
        """What to tell the sender of an error. One that is the server's own is logged."""
        if isinstance(error, Refusal):
            return error
        if isinstance(error, DataError):
            return cls(HTTPStatus.BAD_REQUEST, str(error))
        _log.error("A request has failed.", exc_info=error)
        return cls(HTTPStatus.INTERNAL_SERVER_ERROR, f"The server failed: {type(error).__name__}.")


def check_count(what: str, count: int, most: int) -> None:
    if count > most:
        raise Refusal(
            HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
            f"The request has {count:,} {what}, and the limit is {most:,}. Send it in parts.",
        )
