"""Writes YAML in which every string stays that string, whichever parser reads it."""

import re
from collections.abc import Sequence
from typing import TypeAlias

import yaml

Object: TypeAlias = dict[str, object]


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True


def _represent_text(dumper: _Dumper, text: str) -> yaml.ScalarNode:
    # PyYAML leaves y, n, 1e3 and 0o7 bare, and Go's parsers read them as booleans and numbers.
    style: str | None
    if re.fullmatch(r"[yYnN]|[-+.]?\d[\w.+-]*", text) and not re.fullmatch(r"\d+[MG]i", text):
        style = "'"
    else:
        style = "|" if "\n" in text else None
    return dumper.represent_scalar("tag:yaml.org,2002:str", text, style)


_Dumper.add_representer(str, _represent_text)


def dump(comment: str, documents: Sequence[object]) -> str:
    """The documents, under a comment that must hold no unchecked text."""
    header = "".join(f"# {line}".rstrip() + "\n" for line in comment.strip().splitlines())
    return header + yaml.dump_all(documents, Dumper=_Dumper, sort_keys=False, width=2**30)
