"""Checks of settings, since gin passes on values of any type.

Each takes a setting's name and its value, and returns the value or raises a ConfigError.
"""

import math
import numbers
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeVar

from trainer.errors import ConfigError, suggestion

T = TypeVar("T")


def whole(name: str, value: object, minimum: int = 1) -> int:
    """`value` as an int. A float such as 1e5 is accepted when it is whole."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise ConfigError(f"{name} is {value!r}. Give a whole number, {minimum} or more.")
    return int(value)


def optional_whole(name: str, value: object, minimum: int = 1) -> int | None:
    return None if value is None else whole(name, value, minimum)


def number(name: str, value: object, minimum: float = 0.0, below: float = math.inf) -> float:
    if (
        isinstance(value, bool)
        or not isinstance(value, numbers.Real)
        or not minimum <= float(value) < below
    ):
        limit = f" and below {below:g}" if below < math.inf else ""
        raise ConfigError(f"{name} is {value!r}. Give a number, {minimum:g} or more{limit}.")
    return float(value)


def finite(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not math.isfinite(value):
        raise ConfigError(f"{name} is {value!r}. Give a number.")
    return float(value)


def positive(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not float(value) > 0:
        raise ConfigError(f"{name} is {value!r}. Give a number above 0.")
    return float(value)


def optional_positive(name: str, value: object) -> float | None:
    return None if value is None else positive(name, value)


def boolean(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise ConfigError(f"{name} is {value!r}. Give True or False.")
    return value


def choice(name: str, value: object, options: Sequence[str]) -> str:
    if not isinstance(value, str) or value not in options:
        raise ConfigError(
            f"{name} is {value!r}. Give one of {', '.join(options)}."
            + suggestion(str(value), options)
        )
    return value


def instance(name: str, value: object, methods: Sequence[str], example: str) -> None:
    """Requires an object that has `methods`, and not the class of such objects."""
    if isinstance(value, type) or not all(callable(getattr(value, m, None)) for m in methods):
        raise ConfigError(
            f"{name} is {value!r}. Give an object with {' and '.join(methods)}, such as "
            f"{example}() in Python or @{example}() in gin, parentheses included."
        )


def of_class(name: str, value: T | None, kind: type[T], example: str) -> T | None:
    """`value`, which is None or an instance of `kind`."""
    if value is not None and not isinstance(value, kind):
        raise ConfigError(
            f"{name} is {value!r}. Give an object such as trainer.{example}() in Python or "
            f"@{example}() in gin, parentheses included."
        )
    return value


def listed(name: str, value: Iterable[T]) -> list[T]:
    if isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable):
        raise ConfigError(f"{name} is {value!r}. Give a list, such as [{value!r}].")
    return list(value)


def sizes(name: str, value: Iterable[int]) -> list[int]:
    return [whole(f"An entry of {name}", size) for size in listed(name, value)]


def names(name: str, value: str | Iterable[str]) -> list[str]:
    """`value` as a list of names, paths or globs. It may be a single one."""
    given = [value] if isinstance(value, str | os.PathLike) else listed(name, value)
    return [path(f"An entry of {name}", each) for each in given]


def columns(name: str, value: str | Iterable[str]) -> list[str]:
    """`value` as a list of distinct columns' names. It may be a single one."""
    given = [value] if isinstance(value, str) else listed(name, value)
    if not all(isinstance(each, str) and each for each in given):
        raise ConfigError(f"{name} is {value!r}. Give the names of columns, like ['country'].")
    return list(dict.fromkeys(given))


def patterns(name: str, value: str | Iterable[str]) -> list[re.Pattern[str]]:
    """`value` as a list of compiled regular expressions. It may be a single one."""
    try:
        return [re.compile(p) for p in ([value] if isinstance(value, str) else listed(name, value))]
    except (re.error, TypeError) as error:
        raise ConfigError(f"{name} is {value!r}. Give regular expressions: {error}.") from None


def path(name: str, value: object) -> str:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise ConfigError(f"{name} is {value!r}. Give a path.")
    return str(os.path.expanduser(value))
