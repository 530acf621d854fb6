"""Errors for what the trainer cannot do as Estimator would. Each names a line of the program."""

import importlib.util
import inspect
import os
import sysconfig
import traceback
from collections.abc import Iterable

import tensorflow as tf

from trainer.errors import ConfigError

_PACKAGES = ("tensorflow", "tensorflow_estimator", "tf_keras", "keras", "absl", "trainer")
_SPECS = filter(None, map(importlib.util.find_spec, _PACKAGES))
_FOLDERS = tuple(os.path.dirname(str(spec.origin)) + os.sep for spec in _SPECS)


def refusal(place: str, construct: str, remedy: str) -> ConfigError:
    return ConfigError(f"{place}: the trainer cannot run {construct}. {remedy}")


def here() -> str:
    """The line of the program that is being run."""
    return _last_own(traceback.extract_stack()) or "The program"


def place_of(made: object) -> str:
    """The line of the program that made an op, or that defines an object's class."""
    if isinstance(made, tf.Operation):
        return _last_own(made.traceback) or here()
    path = inspect.getsourcefile(type(made))
    if path and _is_own(path):
        return f"{path}, line {inspect.getsourcelines(type(made))[1]}"
    return here()


def _last_own(frames: Iterable[traceback.FrameSummary]) -> str | None:
    own = [frame for frame in frames if _is_own(frame.filename)]
    return f"{own[-1].filename}, line {own[-1].lineno}" if own else None


def _is_own(path: str) -> bool:
    is_pythons = path.startswith(sysconfig.get_path("stdlib")) and "-packages" not in path
    return not (is_pythons or path.startswith((*_FOLDERS, "<")))
