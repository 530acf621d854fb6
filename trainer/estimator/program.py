"""Runs a program as Python would, given `program.py ...` or `-m module ...`."""

import builtins
import importlib.machinery
import importlib.util
import os
import runpy
import sys
from collections.abc import Mapping, Sequence
from types import ModuleType

from trainer.errors import ConfigError

_NAME, _ALIAS = "trainer", "programs_trainer"
_OWN_FOLDER = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))


def check(command: Sequence[str]) -> None:
    if command[:1] == ["-m"] and command[1:]:
        return
    if not command or not os.path.isfile(command[0]):
        given = f"There is no file {command[0]!r}." if command else "No program is given."
        raise ConfigError(f"{given} Write `python -m trainer estimator program.py`, or -m MODULE.")


def run(command: Sequence[str], search_path: Sequence[str]) -> None:
    is_module = command[0] == "-m"
    sys.argv[:] = command[is_module:]
    home = os.getcwd() if is_module else os.path.dirname(os.path.realpath(command[0]))
    sys.path[:] = [home, *search_path]
    is_aliased = _make_way([home, os.path.dirname(home), os.getcwd()])
    if not is_module:
        runpy.run_path(sys.argv[0], run_name="__main__")
    else:
        name = _aliased(sys.argv[0]) if is_aliased else sys.argv[0]
        runpy.run_module(name, run_name="__main__", alter_sys=True)


def _make_way(folders: Sequence[str]) -> bool:
    """Many programs have a package of their own named `trainer`. Their imports then get that."""
    found = (importlib.machinery.PathFinder.find_spec(_NAME, [folder]) for folder in folders)
    own = next(
        (s for s in found if s and _OWN_FOLDER not in (s.submodule_search_locations or ())), None
    )
    if not own:
        return False
    spec = importlib.machinery.ModuleSpec(_ALIAS, None)
    if own.origin:
        spec = importlib.util.spec_from_file_location(_ALIAS, own.origin) or spec
    places = own.submodule_search_locations
    spec.submodule_search_locations = None if places is None else list(places)
    original = builtins.__import__

    def import_(
        name: str,
        globals: Mapping[str, object] | None = None,
        locals: Mapping[str, object] | None = None,
        fromlist: Sequence[str] | None = (),
        level: int = 0,
    ) -> ModuleType:
        importer = str((globals or {}).get("__name__", _NAME))
        if not level and _aliased(name) != name and _aliased(importer) == importer:
            name = _aliased(name)
            if _ALIAS not in sys.modules:
                _load(spec)
        return original(name, globals, locals, fromlist or (), level)

    builtins.__import__ = import_
    if places is not None:
        _load(spec)
    return True


def _load(spec: importlib.machinery.ModuleSpec) -> None:
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    if spec.origin and spec.loader:
        spec.loader.exec_module(module)


def _aliased(name: str) -> str:
    return _ALIAS + name.removeprefix(_NAME) if name.partition(".")[0] == _NAME else name
