"""Device and thread settings, and the ConfigProto that they make."""

import fractions
import inspect
import json
import math
import os
from collections.abc import Mapping, Sequence

import tensorflow as tf
from google.protobuf import text_format

from trainer import storage
from trainer.base import checks
from trainer.base.cpus import available_cpus
from trainer.base.graphs import ConfigProto
from trainer.errors import ConfigError, suggestion

_GPU_SETTINGS = {
    "gpu_memory_fraction",
    "visible_device_list",
    "allow_growth",
    "allocator_type",
    "force_gpu_compatible",
}


class Devices:
    """How a task uses its machine. None leaves a setting to `json_file`, then to its default.

    `config_proto` is a ConfigProto in text format, merged in last, for any other field.
    """

    def __init__(
        self,
        *,
        gpu_memory_fraction: float | str | None = None,
        visible_device_list: str | int | Sequence[int] | None = None,
        allow_growth: bool | None = None,
        allocator_type: str | None = None,
        force_gpu_compatible: bool | None = None,
        device_count: Mapping[str, int] | None = None,
        require_gpu: bool | None = None,
        allow_soft_placement: bool | None = None,
        log_device_placement: bool | None = None,
        intra_op_threads: int | None = None,
        inter_op_threads: int | None = None,
        xla: bool | None = None,
        layout_optimizer: bool | None = None,
        config_proto: str | None = None,
        json_file: str | os.PathLike[str] | None = None,
    ) -> None:
        given = {name: value for name, value in locals().items() if name in SETTINGS}
        self._settings = _without_none(_load(json_file)) | _without_none(given)
        for name in _SWITCHES:
            checks.boolean(f"Devices.{name}", self._settings.get(name, False))
        self._asks_for_gpu = False
        # This refuses any other bad value.
        self.config_for("worker", 1)

    def changed(self, changes: Mapping[str, object]) -> "Devices":
        """These settings, with a role's own on top. A role's GPU setting asks for a GPU."""
        own = {**_load(changes.get("json_file")), **changes, "json_file": None}
        devices = Devices(**{**self._settings, **own})  # type: ignore[arg-type]
        asks = not _GPU_SETTINGS.isdisjoint(_without_none(own))
        devices._asks_for_gpu = self._asks_for_gpu or asks
        return devices

    def config_for(self, job: str, local_tasks: int, side_by_side: int = 1) -> ConfigProto:
        """The ConfigProto for a task of `job` that shares its machine's CPUs with others.

        By default it can run `side_by_side` ops at once, however few those CPUs are.
        """
        get = self._settings.get
        config = tf.compat.v1.ConfigProto(
            allow_soft_placement=get("allow_soft_placement", True),
            log_device_placement=get("log_device_placement", False),
        )
        threads = max(available_cpus() // local_tasks, 1)
        for kind, default in (("intra", threads), ("inter", max(threads, side_by_side))):
            count = checks.whole(
                f"Devices.{kind}_op_threads", get(f"{kind}_op_threads", default), 0
            )
            setattr(config, f"{kind}_op_parallelism_threads", count)

        gpu = config.gpu_options
        gpu.allow_growth = get("allow_growth", False)
        gpu.force_gpu_compatible = get("force_gpu_compatible", False)
        if "allocator_type" in self._settings:
            allocators = ("BFC", "cuda_malloc_async")
            gpu.allocator_type = checks.choice(
                "Devices.allocator_type", get("allocator_type"), allocators
            )
        if "gpu_memory_fraction" in self._settings:
            gpu.per_process_gpu_memory_fraction = _fraction(get("gpu_memory_fraction"))
        if "visible_device_list" in self._settings:
            gpu.visible_device_list = _device_list(get("visible_device_list"))
        counts = _device_counts(get("device_count", {}))
        if job == "ps" and self._asks_for_gpu and not counts.get("GPU"):
            raise ConfigError(
                "ps/Devices has a GPU setting, but ps tasks work on the CPU alone. Drop it."
            )
        if job == "ps" or (job == "evaluator" and not (get("require_gpu") or self._asks_for_gpu)):
            counts.setdefault("GPU", 0)
        config.device_count.update(counts)
        if self.requires_gpu(job) and counts.get("GPU") == 0:
            raise ConfigError("Devices.require_gpu is set, but device_count has GPU 0. Drop one.")

        graph = config.graph_options
        # It merges additions into AddN, whose order depends on which buffer happens to be free.
        graph.rewrite_options.arithmetic_optimization = graph.rewrite_options.OFF
        # XLA is left off: on CPUs it has made no step faster.
        if get("xla") is not None:
            levels = graph.optimizer_options
            levels.global_jit_level = levels.ON_1 if get("xla") else levels.OFF
            levels.cpu_global_jit = get("xla")
        if get("layout_optimizer") is not None:
            rewrites = graph.rewrite_options
            rewrites.layout_optimizer = rewrites.ON if get("layout_optimizer") else rewrites.OFF
        try:
            text_format.Merge(str(get("config_proto", "")), config)
        except text_format.ParseError as error:
            raise ConfigError(
                f"Devices.config_proto is not a ConfigProto in text format: {error}"
            ) from None
        return config

    def check_threads(self) -> None:
        """Refuses a thread count that comes after TensorFlow has made the process's one pool."""
        count = self._settings.get("intra_op_threads")
        if count is None:
            return
        try:
            tf.config.threading.set_intra_op_parallelism_threads(count)
        except RuntimeError:
            raise ConfigError(
                "This program has already run a TensorFlow op, so Devices.intra_op_threads cannot "
                f"take effect. Call tf.config.threading.set_intra_op_parallelism_threads({count}) "
                "before the first op."
            ) from None

    def requires_gpu(self, job: str) -> bool:
        return bool(self._settings.get("require_gpu")) and job != "ps"


_PARAMETERS = inspect.signature(Devices).parameters
SETTINGS = [name for name in _PARAMETERS if name != "json_file"]
_SWITCHES = [name for name in SETTINGS if _PARAMETERS[name].annotation == bool | None]


def _without_none(settings: Mapping[str, object]) -> dict[str, object]:
    return {name: value for name, value in settings.items() if value is not None}


def _load(json_file: object) -> dict[str, object]:
    """The settings in a JSON file, if one is given."""
    if json_file is None:
        return {}
    path = checks.path("Devices.json_file", json_file)
    try:
        settings = json.loads(storage.read_bytes(path))
    except (OSError, ValueError) as error:
        raise ConfigError(f"Devices.json_file, {path}, cannot be read as JSON: {error}.") from None
    if not isinstance(settings, dict):
        raise ConfigError(f'{path} must hold one JSON object, such as {{"allow_growth": true}}.')
    for name in settings:
        if name not in SETTINGS:
            raise ConfigError(
                f"{path} sets {name!r}, which Devices does not have." + suggestion(name, SETTINGS)
            )
    return settings


def _fraction(value: object) -> float:
    try:
        share = float(fractions.Fraction(str(value).replace(" ", "")))
    except (ValueError, ZeroDivisionError):
        share = math.nan
    if not 0 < share <= 1:
        raise ConfigError(
            f"Devices.gpu_memory_fraction is {value!r}. Give a number above 0 and up to 1, or a "
            "share such as '1/3'."
        )
    return share


def _device_list(value: object) -> str:
    parts = value if isinstance(value, list | tuple) else str(value).split(",")
    ids = [str(part).strip() for part in parts if str(part).strip()]
    if not all(part.isdecimal() for part in ids) or len(set(ids)) < len(ids):
        raise ConfigError(
            f"Devices.visible_device_list is {value!r}. Give distinct GPU numbers, such as '0,2'."
        )
    return ",".join(ids)


def _device_counts(value: object) -> dict[str, int]:
    if not isinstance(value, Mapping):
        raise ConfigError(f"Devices.device_count is {value!r}. Give a dict, such as {{'GPU': 0}}.")
    counts = {}
    for kind, count in value.items():
        kind = checks.choice("A key of Devices.device_count", str(kind).upper(), ("CPU", "GPU"))
        counts[kind] = checks.whole(f"Devices.device_count[{kind!r}]", count, int(kind == "CPU"))
    return counts
