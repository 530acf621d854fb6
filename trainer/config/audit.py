"""Finds the mistakes that gin lets pass, or reports with no hint: wrong names and idle bindings."""

import inspect
import logging

from gin.config import Configurable

from trainer.config import gin_private
from trainer.config.text import Binding, ConfigText, Reference
from trainer.errors import ConfigError, suggestion

_log = logging.getLogger(__name__)
ROLES = ("master", "chief", "worker", "ps", "evaluator")
_REQUIRED = Reference("gin.REQUIRED", is_macro=True)


def is_per_role(binding: Binding) -> bool:
    return binding.scope in ROLES and binding.selector.removeprefix("trainer.") == "Devices"


def check_names(text: ConfigText) -> None:
    macros = {binding.name: binding for binding in text.bindings if not binding.parameter}
    referenced = {ref.name for b in text.bindings for ref in b.references() if ref.is_macro}
    for name, binding in macros.items():
        if name not in referenced and binding.value != _REQUIRED and _near(name, referenced):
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
    needed = {ref.name for binding in last.values() for ref in binding.references()}
    if unset := [name for name in macros if name in needed and macros[name].value == _REQUIRED]:
        raise ConfigError(
            f"The config needs {' and '.join(unset)} ({macros[unset[0]].place}). Give "
            + " ".join(f"--gin.{name}=VALUE" for name in unset)
            + "."
        )


def check_used(text: ConfigText) -> None:
    """Refuses a binding that nothing used, unless a later line replaced what it configures."""
    bindings = text.bindings
    final = {_key(binding): index for index, binding in enumerate(bindings)}
    idle = [i for i in final.values() if not _is_used(bindings[i])]
    # For each line that is out of play, the line that put it out.
    retired = {i: final[_key(b)] for i, b in enumerate(bindings) if final[_key(b)] != i}
    for _ in idle:
        for index in idle:
            ends = [
                end
                for user, end in retired.items()
                if end > index
                and any(_configures(bindings[index], r) for r in bindings[user].references())
            ]
            if ends:
                retired[index] = max(ends)
    for binding in (bindings[index] for index in idle if index not in retired):
        if not binding.parameter:
            names = {ref.name for b in bindings for ref in b.references() if ref.is_macro}
            raise _unused(binding, suggestion(binding.name, names - {binding.name}))
        found = _configurable(binding.selector, binding.place)
        if not binding.scope and not inspect.isclass(found.wrapped):
            # A hook or a source may still call it.
            _log.warning("Nothing has used %s so far (%s).", binding.name, binding.place)
            continue
        raise _unused(binding, _hint(binding, found))


def _hint(binding: Binding, found: Configurable) -> str:
    scopes = {scope for scope, name in gin_private.calls() if name == found.selector}
    if not scopes:
        return f" No @{binding.selector} is in use: bind one, such as Trainer.optimizer = @SGD()."
    if binding.scope in ROLES:
        return " Only Devices can differ by role."
    return suggestion(binding.scope, scopes | set(ROLES if found.name == "Devices" else ()))


def _unused(binding: Binding, hint: str) -> ConfigError:
    return ConfigError(
        f"Nothing uses {binding.name} ({binding.place}). Correct it or remove it.{hint}"
    )


def _near(name: str, known: set[str]) -> bool:
    return bool(suggestion(name, known))


def _key(binding: Binding) -> tuple[str, str, str]:
    if not binding.parameter:
        return binding.name, "gin.macro", "value"
    return binding.scope, _configurable(binding.selector, binding.place).selector, binding.parameter


def _is_used(binding: Binding) -> bool:
    if is_per_role(binding) or binding.name.endswith("Trainer.devices"):
        return True
    scope, selector, parameter = _key(binding)
    return any(
        name == selector and _within(used, scope) and parameter in values
        for (used, name), values in gin_private.calls().items()
    )


def _within(scope: str, outer: str) -> bool:
    return not outer or f"{scope}/".startswith(f"{outer}/")


def _configures(binding: Binding, reference: Reference) -> bool:
    if reference.is_macro or not binding.parameter:
        return reference.is_macro and reference.name == binding.name
    scope, _, selector = reference.name.rpartition("/")
    same = _configurable(selector, binding.place).selector == _key(binding)[1]
    return same and (not scope or _within(scope, binding.scope))


def _configurable(selector: str, place: str) -> Configurable:
    matches = gin_private.configurables(selector)
    if len(matches) == 1:
        return matches[0]
    if names := [found.selector for found in matches]:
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
