"""Finds gin files, and reads them and the command line's bindings as one text.

This needs neither TensorFlow nor the modules that the config imports.
"""

import dataclasses
import io
import os
import pathlib
import re
import tokenize
from collections.abc import Iterator, Sequence
from typing import TypeAlias

from gin import config_parser

from trainer import storage
from trainer.base.text import open_text
from trainer.errors import ConfigError, suggestion

DEFAULT_FILE = "digits.gin"
_PACKAGE = pathlib.Path(__file__).resolve().parent.parent
# A wheel holds the configs inside the package, and a checkout beside it.
SHIPPED = (_PACKAGE if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent) / "configs"
COMMAND_LINE = "the command line"
_Statement: TypeAlias = (
    config_parser.BindingStatement | config_parser.ImportStatement | config_parser.IncludeStatement
)
# If a config has one of these words, no faulty line of it is repeated in a message.
_SECRET = re.compile(r"options|passw|secret|token|sasl|ssl", re.IGNORECASE)
_SYNTAX_ERRORS = (SyntaxError, tokenize.TokenError, ValueError, TypeError)


@dataclasses.dataclass(frozen=True)
class Reference:
    """`@name` or `%name`, not yet looked up."""

    name: str
    is_macro: bool


@dataclasses.dataclass(frozen=True)
class Binding:
    """`scope/selector.parameter = value`. A macro has no parameter.

    `place` says where it was written, for messages.
    """

    scope: str
    selector: str
    parameter: str
    value: object
    place: str

    @property
    def name(self) -> str:
        scoped = f"{self.scope}/{self.selector}".lstrip("/")
        return f"{scoped}.{self.parameter}".rstrip(".")

    def references(self) -> list[Reference]:
        return list(_references(self.value))


class _Delegate(config_parser.ParserDelegate):
    def configurable_reference(self, name: str, evaluate: bool) -> Reference:
        return Reference(name, is_macro=False)

    def macro(self, name: str) -> Reference:
        return Reference(name, is_macro=True)


class ConfigText:
    """A config as `text`: the files, with their includes written out, and then the bindings.

    `imports` has each module that it imports, and where. `folders` are those of the user's files.
    """

    def __init__(self, files: Sequence[str], bindings: Sequence[str]) -> None:
        self.bindings: list[Binding] = []
        self.imports: dict[str, str] = {}
        self.folders: list[str] = []
        parts = [self._file(name, "", ()) for name in files or [DEFAULT_FILE]]
        parts += [self._add(text, None, ()) for text in bindings]
        self.text = "".join(parts)

    def value(self, name: str) -> object:
        """What a parameter or a macro is last bound to, with macros followed."""
        return self.resolve(Reference(name, is_macro=True))

    def resolve(self, value: object) -> object:
        """The value itself or, for a macro, what that stands for."""
        # Bounded, since macros may refer to each other in a circle.
        for _ in self.bindings:
            if isinstance(value, Reference) and value.is_macro:
                names = (value.name, f"trainer.{value.name}")
                value = next((b.value for b in reversed(self.bindings) if b.name in names), None)
        return value

    def _file(self, name: str, beside: str, including: tuple[str, ...]) -> str:
        """Adds a file. `including` are the files whose includes have led to it."""
        path = _find(name, beside, including)
        if storage.is_local(path) and not path.startswith(str(SHIPPED)):
            self.folders.append(os.path.dirname(path))
        return self._add(_read(path), path, (*including, path))

    def _add(self, text: str, path: str | None, including: tuple[str, ...]) -> str:
        """Notes a text's bindings and imports, and returns it with its includes written out."""
        lines = text.removesuffix("\n").split("\n")
        for statement in _parse(text, path):
            line = statement.location.line_num
            place = f"{path}, line {line}" if path else COMMAND_LINE
            if isinstance(statement, config_parser.BindingStatement):
                self.bindings.append(Binding(*statement[:4], place))  # type: ignore[call-arg]
            elif isinstance(statement, config_parser.ImportStatement):
                self.imports.setdefault(statement.module, place)
            elif isinstance(statement, config_parser.IncludeStatement):
                beside = os.path.dirname(path or "")
                lines[line - 1] = self._file(statement.filename, beside, including).rstrip("\n")
        return "\n".join(lines) + "\n"


def binding_from_flag(text: str) -> str:
    """Quotes a value that is not gin, so that paths and words need no quotes of their own."""
    match = re.fullmatch(r"\s*([\w./]+)\s*=\s*(.*?)\s*", text, re.DOTALL)
    if not match:
        return text
    name, value = match.groups()
    if value.startswith(("'", '"', "@", "%", "[", "(", "{")) or "#" not in value:
        try:
            if all(s.location.line_num == 1 for s in _parse(text, None)) or "\n" in value:
                return f"{name} = {value}"
        except ConfigError:
            # A glob may start with a bracket, but it does not end with one.
            if value.startswith(("'", '"', "@")) or re.fullmatch(r"[\[({].*[\])}]", value):
                raise
    return f"{name} = {value!r}"


def _parse(text: str, path: str | None) -> list[_Statement]:
    try:
        return list(config_parser.ConfigParser(text + "\n", _Delegate()))
    except _SYNTAX_ERRORS as error:
        line = getattr(error, "lineno", None)
        culprit = getattr(error, "text", None) or ""
        if path:
            place = f"{path}, line {line}," if line else path
        else:
            place, culprit = "A binding", culprit or text
        cause = str(error.args[0]).splitlines()[0].rstrip(".")
        shown = f": {culprit.strip()}" if culprit.strip() and not _SECRET.search(text) else ""
        raise ConfigError(
            f"{place} is not valid gin ({cause}){shown}. Write each setting like "
            "Trainer.max_steps = 500, with text in quotes and brackets closed."
        ) from None


def _find(name: str, beside: str, including: tuple[str, ...]) -> str:
    """A gin file's path: beside the file that includes it, as given, or among those shipped."""
    storage.check_scheme(name)
    name = os.path.expanduser(name)
    places = [os.path.join(beside, name) if storage.is_local(name) else name, name]
    places += [str(SHIPPED / name), str(SHIPPED / f"{name}.gin")]
    paths = [os.path.abspath(p) if storage.is_local(p) else p for p in places if storage.exists(p)]
    paths = [path for path in paths if not storage.is_folder(path)]
    # A file may include the shipped config of its own name.
    for path in paths:
        if path not in including:
            return path
    if paths:
        raise ConfigError(
            f"{paths[0]} includes itself, by way of {including[-1]}. Drop an include."
        )
    shipped = storage.listdir(str(SHIPPED))
    near = [*shipped, *storage.listdir(os.path.dirname(places[0]) or ".")]
    included = f", which {including[-1]} includes" if including else ""
    raise ConfigError(
        f"There is no gin file {name!r}{included}. Give a path, or one of {', '.join(shipped)}."
        + suggestion(os.path.basename(name), near)
    )


def _read(path: str) -> str:
    try:
        text = open_text(io.BytesIO(storage.read_bytes(path))).read()
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise ConfigError(f"Cannot read {path}: {cause}. Check it.") from None
    # Leading spaces mean nothing to gin outside a block, but its tokenizer wants them consistent.
    has_blocks = re.search(r"(?m)^\s*[\w./]+\s*:\s*(#.*)?$", text) or re.search("'''|\"\"\"", text)
    text = re.sub(r"\r\n?", "\n", text)
    return text if has_blocks else re.sub(r"(?m)^[ \t\u00a0]+(?=[\w./]+\s*=)", "", text)


def _references(value: object) -> Iterator[Reference]:
    if isinstance(value, Reference):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.items() if isinstance(value, dict) else value:
            yield from _references(item)
