"""The names under which an export takes its features.

`tf.saved_model.load` makes a Python parameter of each input, with "_" for every character that is
not a letter or a digit. If one of them is not a legal parameter, or two are equal, nothing loads.
So those features, and only those, get another name.
"""

import itertools
import keyword
import os
from collections.abc import Collection, Mapping

from trainer import storage

_FILE = os.path.join("assets.extra", "renamed_inputs.json")


def choose(features: Collection[str]) -> dict[str, str]:
    """A new name for each feature that cannot keep its own."""
    taken: set[str] = set()
    unusable = []
    # Of `a_b` and `a b`, the one that is a parameter already keeps its name.
    for name in sorted(features, key=lambda name: name != _parameter(name)):
        if name and _is_legal(_parameter(name)) and _parameter(name) not in taken:
            taken.add(_parameter(name))
        else:
            unusable.append(name)
    renamed = {}
    for name in unusable:
        # Python has no use for some letters and digits, such as the one in m².
        stem = _parameter("".join(c if f"a{c}".isidentifier() else "_" for c in name))
        stem = stem if stem.isidentifier() else f"arg_{stem}"
        numbered = (f"{stem}_{number}" for number in itertools.count(2))
        choices = itertools.chain([stem if _is_legal(stem) else f"{stem}_"], numbered)
        renamed[name] = next(new for new in choices if new not in taken)
        taken.add(renamed[name])
    return renamed


def write(export: str, renamed: Mapping[str, str]) -> None:
    if renamed:
        storage.write_json(os.path.join(export, _FILE), renamed)


def read(export: str) -> dict[str, str]:
    """What `choose` gave when this export was written."""
    return storage.read_json(os.path.join(export, _FILE)) or {}


def _parameter(name: str) -> str:
    """What TensorFlow makes of an input's name."""
    plain = "".join(c if c.isalnum() else "_" for c in name)
    return plain if plain[:1].isalpha() else f"arg_{plain}"


def _is_legal(parameter: str) -> bool:
    # A loaded signature is called as a method, whose first parameter is `self`.
    return parameter.isidentifier() and not keyword.iskeyword(parameter) and parameter != "self"
