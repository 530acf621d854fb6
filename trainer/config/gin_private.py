"""Every use of gin's private parts. Check these when its version bound is raised."""

import functools
import pprint
import types
from collections.abc import Mapping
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


def operative_text() -> str:
    """The operative config with dicts unsorted: the order of Trainer.optimizer's keys matters."""
    in_order = types.SimpleNamespace(pformat=functools.partial(pprint.pformat, sort_dicts=False))
    with mock.patch.object(gin.config, "pprint", in_order):
        return str(gin.operative_config_str())
