"""Finds the mistakes that gin lets pass, or reports with no hint: wrong names and idle bindings."""

import inspect
import logging
from collections.abc import Iterable, Sequence

from gin.config import Configurable

from trainer.cluster.topology import JOBS
from trainer.config import gin_private
from trainer.config.text import Binding, ConfigText, Reference
from trainer.errors import ConfigError, suggestion

_log = logging.getLogger(__name__)
_REQUIRED = Reference("gin.REQUIRED", is_macro=True)


def chooses_devices(binding: Binding) -> bool:
    """Whether it sets Trainer.devices or a role's Devices. The trainer reads those, and not gin."""
    is_per_role = binding.scope in JOBS and binding.selector.removeprefix("trainer.") == "Devices"
    return is_per_role or binding.name.endswith("Trainer.devices")


def check_names(text: ConfigText) -> None:
    """Refuses unknown classes and parameters, and macros that are misspelt or unset."""
    macros = {binding.name: binding for binding in text.bindings if not binding.parameter}
    referenced = _macros_used_by(text.bindings)
    for name, binding in macros.items():
        if name not in referenced and binding.value != _REQUIRED and suggestion(name, referenced):
            raise _unused(binding, suggestion(name, referenced))
    for binding in text.bindings:
        if binding.parameter:
            _check_parameter(binding, _configurable(binding.selector, binding.place))
        for ref in binding.references():
            if not ref.is_macro:
                _configurable(ref.name.rpartition("/")[2], binding.place)
            elif ref.name not in macros and not gin_private.is_constant(ref.name):
                raise ConfigError(
                    f"{binding.name}, at {binding.place}, uses the macro %{ref.name}, which is not "
                    f"set. Give --gin.{ref.name}=VALUE." + suggestion(ref.name, macros)
                )
    last = {binding.name: binding for binding in text.bindings}
    needed = _macros_used_by(last.values())
    unset = [name for name in macros if name in needed and macros[name].value == _REQUIRED]
    if unset:
        flags = " ".join(f"--gin.{name}=VALUE" for name in unset)
        raise ConfigError(
            f"The config needs {' and '.join(unset)} ({macros[unset[0]].place}). Give {flags}."
        )


def check_used(text: ConfigText) -> None:
    """Refuses a binding that nothing used, unless a later line replaced what it configures."""
    for binding in _idle(text.bindings):
        if not binding.parameter:
            others = _macros_used_by(text.bindings) - {binding.name}
            raise _unused(binding, suggestion(binding.name, others))
        found = _configurable(binding.selector, binding.place)
        if not binding.scope and not inspect.isclass(found.wrapped):
            # A hook or a source may still call it.
            _log.warning("Nothing has used %s so far (%s).", binding.name, binding.place)
            continue
        raise _unused(binding, _hint(binding, found))


def _idle(bindings: Sequence[Binding]) -> list[Binding]:
    """The bindings that nothing used, apart from those that a later line made pointless."""
    last = {_key(binding): line for line, binding in enumerate(bindings)}
    unused = [line for line in last.values() if not _is_used(bindings[line])]
    # For each line that no longer counts, the later line that is the reason.
    replaced_by = {line: last[_key(binding)] for line, binding in enumerate(bindings)}
    replaced_by = {line: later for line, later in replaced_by.items() if later != line}
    # What only such a line referred to no longer counts either, and so on down a chain.
    for _ in unused:
        for line in unused:
            reasons = [
                later
                for user, later in replaced_by.items()
                if later > line
                and any(_configures(bindings[line], ref) for ref in bindings[user].references())
            ]
            if reasons:
                replaced_by[line] = max(reasons)
    return [bindings[line] for line in unused if line not in replaced_by]


def _macros_used_by(bindings: Iterable[Binding]) -> set[str]:
    return {ref.name for binding in bindings for ref in binding.references() if ref.is_macro}


def _hint(binding: Binding, found: Configurable) -> str:
    scopes = {scope for scope, name in gin_private.calls() if name == found.selector}
    if not scopes:
        called = sorted({name.rpartition(".")[2] for _, name in gin_private.calls()} - {"macro"})
        return (
            f" No @{binding.selector} is in use, only {', '.join(called)}. Give the setting to one "
            "of those, or bind this one, as in Trainer.optimizer = @SGD()."
        )
    if binding.scope in JOBS:
        return " Only Devices can differ by role."
    return suggestion(binding.scope, scopes | set(JOBS if found.name == "Devices" else ()))


def _unused(binding: Binding, hint: str) -> ConfigError:
    return ConfigError(
        f"Nothing uses {binding.name} ({binding.place}). Correct it or remove it.{hint}"
    )


def _key(binding: Binding) -> tuple[str, str, str]:
    """The scope, full selector and parameter under which gin records a binding."""
    if not binding.parameter:
        return binding.name, "gin.macro", "value"
    return binding.scope, _configurable(binding.selector, binding.place).selector, binding.parameter


def _is_used(binding: Binding) -> bool:
    if chooses_devices(binding):
        return True
    scope, selector, parameter = _key(binding)
    return any(
        name == selector and _within(used, scope) and parameter in values
        for (used, name), values in gin_private.calls().items()
    )


def _within(scope: str, outer: str) -> bool:
    return not outer or f"{scope}/".startswith(f"{outer}/")


def _configures(binding: Binding, reference: Reference) -> bool:
    """Whether a binding sets something of what a reference names."""
    if reference.is_macro or not binding.parameter:
        return reference.is_macro and reference.name == binding.name
    scope, _, selector = reference.name.rpartition("/")
    same = _configurable(selector, binding.place).selector == _key(binding)[1]
    return same and (not scope or _within(scope, binding.scope))


def _configurable(selector: str, place: str) -> Configurable:
    matches = gin_private.configurables(selector)
    if len(matches) == 1:
        return matches[0]
    if matches:
        names = [found.selector for found in matches]
        raise ConfigError(f"{selector}, at {place}, could be any of {names}. Write it in full.")
    raise ConfigError(
        f"Gin knows no {selector} ({place}). Correct the name, or mark your class with "
        "@gin.configurable and import its module in the gin file."
        + suggestion(selector, [found.name for found in gin_private.configurables()])
    )


def _check_parameter(binding: Binding, found: Configurable) -> None:
    if binding.parameter in (found.denylist or ()) and found.selector == "trainer.Trainer":
        raise ConfigError(
            f"{binding.name} cannot be set from gin ({binding.place}). Use the flags --train_dir, "
            "--job, --task and the host lists."
        )
    if not gin_private.might_take(found, binding.parameter):
        names = list(inspect.signature(found.wrapped).parameters)
        raise ConfigError(
            f"{binding.selector} has no setting {binding.parameter!r} ({binding.place})."
            + (suggestion(binding.parameter, names) or f" It has {', '.join(names) or 'none'}.")
        )
