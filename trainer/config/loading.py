"""Registers the public names with gin, builds a Trainer, and records the operative config."""

import copy
import functools
import importlib
import os
import sys
from collections.abc import Callable, Sequence

import gin
import tensorflow as tf

import trainer
from trainer.cluster.topology import JOBS, Cluster, TaskSpec, Topology
from trainer.config import audit, gin_private
from trainer.config.text import Binding, ConfigText
from trainer.devices import Devices
from trainer.errors import ConfigError, DataError, TrainerError
from trainer.models.tower_columns import tower_keys
from trainer.run.hook_checks import REFUSED
from trainer.schema import Key
from trainer.sources.base import SourceLike
from trainer.sources.files import Paths
from trainer.training import Trainer

# Public names that are interfaces, results or errors.
_NOT_CONFIGURABLE = {
    *("Hook", "Model", "Optimizer", "Source", "BatchQueue", "Context", "Feature", "Metric"),
    *("Report", "Result", "Schema", "TaskSpec", "ConfigError", "DataError", "TrainerError"),
    *("GrowingSource", "Part", "Predictor", "estimator", "launch"),
}
_FROM_FLAGS = ["cluster", "task", "train_dir"]
_TENSORFLOWS_HOOKS = ("LoggingTensorHook", "NanTensorHook", "ProfilerHook", "StopAtStepHook")


def _source_if_given(source: Callable[..., SourceLike], files: Paths | None) -> SourceLike | None:
    """Lets a config's macro for some files default to None."""
    return None if files is None else source(files=files)


def _columns_of(towers: Sequence[Key | Sequence[Key]]) -> list[Key]:
    """All the columns of some towers."""
    return [key for tower in towers for key in tower_keys(tower)]


def _ids_as_categories(towers: Sequence[Key | Sequence[Key]]) -> dict[Key, str]:
    """TableSource.types for the same towers."""
    return {key: "category" for tower in towers for key in tower_keys(tower)[:1]}


# These are registered only if the user has no class of the same name. A stored config.gin may
# refer to such a class without its module, which would otherwise become ambiguous.
_UNLESS_TAKEN = {
    "Gate": trainer.Gate,
    "KafkaSource": trainer.KafkaSource,
    "RMSProp": trainer.RMSProp,
    "TwoTower": trainer.TwoTower,
    "source_if_given": _source_if_given,
    "columns_of": _columns_of,
    "ids_as_categories": _ids_as_categories,
    **{name: getattr(tf.compat.v1.train, name) for name in _TENSORFLOWS_HOOKS},
    **{kind.__name__: kind for kind in REFUSED},
}


@functools.cache
def _register() -> dict[str, type]:
    """Registers the public classes, and returns the wrappers through which gin configures them."""
    # Unlike the decorator, this leaves direct calls from Python alone.
    return {
        name: gin.external_configurable(
            getattr(trainer, name),
            module="trainer",
            denylist=_FROM_FLAGS if name == "Trainer" else None,
        )
        for name in trainer.__all__  # type: ignore[attr-defined]
        if name not in _NOT_CONFIGURABLE and name not in _UNLESS_TAKEN
    }


class Config:
    """A config that gin has parsed. Gin's state is global, so a process has one of these.

    `folders` are where the modules that it imports are looked for.
    """

    def __init__(self, text: ConfigText, folders: Sequence[str] = ()) -> None:
        self._text = text
        self._classes = _register()
        self.folders = list(dict.fromkeys([os.getcwd(), *folders, *text.folders]))
        sys.path[:0] = self.folders
        for module, place in text.imports.items():
            self._import(module, place)
        for name, kind in _UNLESS_TAKEN.items():
            if not gin_private.configurables(name):
                gin.external_configurable(kind, name, module="trainer")
        audit.check_names(text)
        gin.clear_config()
        try:
            gin.parse_config(text.text)
        except (ValueError, SyntaxError, ImportError, AttributeError, NameError) as error:
            raise ConfigError(f"The gin config cannot be used: {error}") from None
        self._operative: str | None = None

    def trainer(
        self,
        cluster: Cluster | None,
        task: TaskSpec,
        train_dir: str,
        devices: Devices | None = None,
    ) -> Trainer:
        """Builds the Trainer. Without `devices`, it has those that the config gives its role."""
        try:
            devices = devices or self._devices(Topology(cluster, task))
            return self._classes["Trainer"](cluster, task, train_dir, devices=devices)
        except TrainerError as error:
            # Gin appends the chain of calls to a copy of the exception.
            kind = DataError if isinstance(error, DataError) else ConfigError
            raise kind(str(error).split("\n  In call to")[0]) from None
        except (TypeError, ValueError, RuntimeError, OSError, RecursionError) as error:
            words = " ".join(str(error).split("\n  In call to")[:2])
            raise ConfigError(
                f"The gin config cannot be built: {' '.join(words.split())[:600]}. Check that "
                "binding's name and value."
            ) from None

    def keywords(self, topology: Topology) -> dict[str, object]:
        """What it gives Trainer. It then leaves gin empty, for a program's own use."""
        bound = {**gin.get_bindings("trainer.Trainer"), "devices": self._devices(topology)}
        gin.clear_config()
        return bound

    def _devices(self, topology: Topology) -> Devices:
        bound = gin.get_bindings("trainer.Trainer", resolve_references=False).get("devices")
        common = copy.deepcopy(bound) or self._classes["Devices"]()
        # Every task checks every role's settings, so that all of them refuse a bad one.
        for role in JOBS:
            _for_roles(common, [role])
        roles = ["worker", "master", "chief"] if topology.is_master else [topology.task.type]
        return _for_roles(common, roles)

    def operative(self) -> str:
        """The text of config.gin, once the model is built. Refuses bindings that nothing used."""
        if self._operative is None:
            lines = [
                f"{binding.name} = {gin.query_parameter(binding.name)!r}"
                for binding in self._text.bindings
                if audit.chooses_devices(binding)
            ]
            audit.check_used(self._text)
            self._operative = gin_private.operative_text(self._secret_macros())
            if lines:
                self._operative += "\n".join(["\n# Devices by role:", *dict.fromkeys(lines), ""])
        return self._operative

    def _secret_macros(self) -> set[str]:
        """The macros that only secret parameters lead to."""
        bindings = self._text.bindings

        def reached(roots: Sequence[Binding]) -> set[str]:
            names = {each.name for root in roots for each in root.references() if each.is_macro}
            for _ in bindings:
                macros = (b for b in bindings if not b.parameter and b.name in names)
                names |= {each.name for b in macros for each in b.references() if each.is_macro}
            return names

        secret = [b for b in bindings if gin_private.is_secret(b.selector, b.parameter)]
        return reached(secret) - reached([b for b in bindings if b.parameter and b not in secret])

    def _import(self, module: str, place: str) -> None:
        if module.startswith("__gin__"):
            raise ConfigError(
                f"{place} asks for gin's dynamic registration, which is not supported. Mark your "
                "classes with @gin.configurable, and import their module."
            )
        try:
            importlib.import_module(module)
        except ModuleNotFoundError as error:
            raise ConfigError(
                f"{place} imports {module}, but there is no module {error.name!r}. Install it, or "
                f"put it in {' or '.join(self.folders)}."
            ) from None


def _for_roles(devices: Devices, roles: Sequence[str]) -> Devices:
    """`devices`, with the settings in each role's scope on top."""
    for role in roles:
        changes = gin.get_bindings(f"{role}/trainer.Devices", inherit_scopes=False)
        if changes and isinstance(devices, Devices):
            devices = devices.changed(changes)
    return devices
