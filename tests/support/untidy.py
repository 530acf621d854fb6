"""Makes a process's world untidy: its clock wrong, and its run's storage as NFS or gs:// may be."""

import errno
import os
import random
import time

import tensorflow as tf

from trainer import storage
from trainer.checkpoints import bundle
from trainer.storage.local import LocalFileSystem

CACHE_SECS = 0.7
_chance = random.SystemRandom()


def install(environment):
    if secs := environment.get("UNTIDY_CLOCK"):
        _skew_the_clock(secs)
    if folder := environment.get("UNTIDY_STORAGE"):
        _spoil_storage(folder, float(environment.get("UNTIDY_FAILURES", 0.03)))


def _skew_the_clock(secs):
    """With "random", each process that is forked from this one is on a host of its own too."""
    real, skew = time.time, [0]

    def choose():
        skew[0] = _chance.choice([-3600, 0, 3600]) if secs == "random" else float(secs)

    choose()
    os.register_at_fork(after_in_child=choose)
    time.time = lambda: real() + skew[0]
    time.time_ns = lambda: int(time.time() * 1e9)


def _spoil_storage(folder, failures):
    real, mount = storage.file_system, Unreliable(failures)
    storage.file_system = lambda path: mount if path.startswith(folder) else real(path)
    get = bundle.Reader.get

    # TensorFlow reads checkpoints by itself.
    def get_or_fail(reader, name):
        if _chance.random() < failures:
            raise tf.errors.UnknownError(None, None, f"{reader.prefix}; Input/output error")
        return get(reader, name)

    bundle.Reader.get = get_or_fail


class Unreliable:
    """Calls are slow, and some fail, before or after they have taken effect.

    What other processes change shows late, and a file that has grown may be read at its old length.
    """

    def __init__(self, failures):
        self._disk, self._failures, self._cache = LocalFileSystem(), failures, {}

    def __getattr__(self, name):
        def call(path, *arguments):
            time.sleep(_chance.choice([0.001] * 30 + [0.05]))
            self._perhaps_fail()
            if name in ("status", "listdir", "read"):
                return self._cached(name, path, arguments)
            answer = getattr(self._disk, name)(path, *arguments)
            self._forget(path, *(text for text in arguments[:1] if isinstance(text, str)))
            self._perhaps_fail()
            return answer

        return call

    def _perhaps_fail(self):
        if _chance.random() < self._failures:
            number = _chance.choice([errno.EIO, errno.ESTALE, errno.ETIMEDOUT])
            raise OSError(number, os.strerror(number))

    def _cached(self, name, path, arguments):
        key, now = (path, name, arguments), time.monotonic()
        when, answer = self._cache.get(key, (0, None))
        if now - when > CACHE_SECS:
            try:
                answer = getattr(self._disk, name)(path, *arguments)
            except FileNotFoundError as error:
                answer = error
            self._cache[key] = now, answer
        elif isinstance(answer, bytes) and _chance.random() < 0.2:
            return self._disk.read(path, *arguments)[: len(answer)]
        if isinstance(answer, Exception):
            raise FileNotFoundError(errno.ENOENT, answer.strerror, path)
        return answer

    def _forget(self, *paths):
        """A host sees its own changes at once."""
        for key in list(self._cache):
            if any(key[0].startswith(path) or path.startswith(key[0]) for path in paths):
                self._cache.pop(key, None)
