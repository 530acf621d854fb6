"""Loads TensorFlow with the trainer's defaults, and without its start-up notices."""

import contextlib
import logging
import os
import platform
import sys
import tempfile
import warnings
from collections.abc import Iterator

from trainer.base import memory

# Whoever sets TensorFlow's own variable wants its messages.
_LEVEL_VARIABLE = "TF_CPP_MIN_LOG_LEVEL"
_GRPC_EXPERIMENTS = "-event_engine_client,-event_engine_listener,-event_engine_callback_cq"


def import_tensorflow() -> None:
    """Imports TensorFlow quietly, changing the whole process. A failure shows what it printed."""
    if "tensorflow" in sys.modules:
        return
    os.environ.setdefault(_LEVEL_VARIABLE, "3")
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    # gRPC's older I/O layer hands each message between fewer threads.
    os.environ.setdefault("GRPC_EXPERIMENTS", _GRPC_EXPERIMENTS)
    memory.use_system_allocator()
    if platform.machine() == "x86_64":
        # TensorFlow leaves oneDNN off on most AMD CPUs, where it convolves far faster too.
        os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
    # Some notices are written to the descriptor before any log level is read.
    held = _held_stderr() if os.environ[_LEVEL_VARIABLE] != "0" else contextlib.nullcontext()
    with held, memory.without_gc(), _keras_deferred(), warnings.catch_warnings(action="ignore"):
        import tensorflow  # noqa: F401


@contextlib.contextmanager
def quiet_tensorflow() -> Iterator[None]:
    """Hides the deprecation warnings of the graph-mode classes that the trainer is built on."""
    with contextlib.ExitStack() as stack, warnings.catch_warnings():
        for logger in map(logging.getLogger, ("tensorflow", "absl")):
            stack.callback(logger.setLevel, logger.level)
            if os.environ.get(_LEVEL_VARIABLE) != "0":
                logger.setLevel(logging.ERROR)
        warnings.filterwarnings("ignore", r"`(tf\.layers|layer)\.\w+` is deprecated")
        yield


@contextlib.contextmanager
def _keras_deferred() -> Iterator[None]:
    """Keeps TensorFlow from preloading Keras, which doubles its import. It loads on first use."""
    blocked = sys.modules.setdefault("keras", None) is None  # type: ignore[arg-type]
    try:
        yield
    finally:
        if blocked:
            del sys.modules["keras"]


@contextlib.contextmanager
def _held_stderr() -> Iterator[None]:
    """Discards what is written to standard error, unless the block raises."""
    sys.stderr.flush()
    original = os.dup(2)
    with tempfile.TemporaryFile() as held:
        os.dup2(held.fileno(), 2)
        try:
            yield
        except Exception:
            held.seek(0)
            os.write(original, held.read())
            raise
        finally:
            os.dup2(original, 2)
            os.close(original)
