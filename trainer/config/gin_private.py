"""Every use of gin's private parts. Check these when its version bound is raised."""

import functools
import pprint
import types
from collections.abc import Collection, Mapping
from unittest import mock

import gin.config
from gin.config import Configurable


def configurables(selector: str | None = None) -> list[Configurable]:
    """Those that a selector could mean, or all that are registered."""
    registry = gin.config._REGISTRY
    if selector is None:
        return [found for _, found in registry.items()]
    return [registry[name] for name in registry.matching_selectors(selector)]


def is_constant(name: str) -> bool:
    return bool(gin.config._CONSTANTS.matching_selectors(name))


def might_take(configurable: Configurable, parameter: str) -> bool:
    return bool(gin.config._might_have_parameter(configurable.wrapper, parameter))


def calls() -> Mapping[tuple[str, str], Mapping[str, object]]:
    """By scope and full selector: the parameters that gin has supplied so far."""
    return gin.config._OPERATIVE_CONFIG


def is_secret(selector: str, parameter: str) -> bool:
    """Whether a class names a parameter among its `secret_parameters`."""
    found = configurables(selector) if parameter else []
    return any(parameter in getattr(each.wrapped, "secret_parameters", ()) for each in found)


def operative_text(secret_macros: Collection[str]) -> str:
    """The operative config but for secrets, with dicts unsorted: Trainer.optimizer has an order."""
    in_order = types.SimpleNamespace(pformat=functools.partial(pprint.pformat, sort_dicts=False))
    shown = {
        (scope, selector): {name: v for name, v in values.items() if not is_secret(selector, name)}
        for (scope, selector), values in calls().items()
        if not (selector == "gin.macro" and scope in secret_macros)
    }
    with mock.patch.multiple(gin.config, pprint=in_order, _OPERATIVE_CONFIG=shown):
        return str(gin.operative_config_str())
