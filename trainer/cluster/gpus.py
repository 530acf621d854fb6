"""Gives a task its GPUs before TensorFlow takes them all.

A process has one numbering of GPUs, one allocator for each and one set of thread pools, fixed by
whichever comes first of its sessions and TensorFlow's eager context. Building a `cond` is enough
to start that context, which knows nothing of a ConfigProto.
"""

import copy

import tensorflow as tf

from trainer.base.graphs import ConfigProto, without_cluster
from trainer.errors import ConfigError

# What workers that share a GPU take between them. Each one's CUDA context needs room too.
_SHARED_MEMORY = 0.9
_claimed: list[tf.compat.v1.GPUOptions] = []


def present() -> int:
    """The GPUs that CUDA shows this process. Looking creates no device."""
    return len(tf.config.list_physical_devices("GPU"))


def hide_from_eager_mode() -> None:
    """Keeps TensorFlow's eager context from taking any GPU. It must not have started yet."""
    tf.config.set_visible_devices([], "GPU")


def chosen(config: ConfigProto) -> list[int]:
    """The GPUs that a config allows, by CUDA's numbers."""
    limit = config.device_count.get("GPU")
    if limit == 0:
        return []
    listed = [int(number) for number in config.gpu_options.visible_device_list.split(",") if number]
    if listed and max(listed) >= present():
        raise ConfigError(
            f"Devices.visible_device_list names GPU {max(listed)}, but this machine has "
            f"{present()}. Number them from 0, or set Devices.device_count = {{'GPU': 0}} to use "
            "the CPU."
        )
    return (listed or _eager_gpus() or list(range(present())))[:limit]


def deal(config: ConfigProto, index: int, workers: int) -> None:
    """Narrows the config to the share of one of `workers` that were all given the same GPUs."""
    gpus, options = chosen(config), config.gpu_options
    if not gpus:
        return
    place = index % len(gpus)
    options.visible_device_list = ",".join(map(str, gpus[place::workers]))
    sharers = len(range(place, workers, len(gpus)))
    if sharers > 1:
        asked = options.per_process_gpu_memory_fraction
        # The proto holds a float32, in which three thirds are more than 1.
        if round(asked * sharers, 6) > 1:
            raise ConfigError(
                f"Devices.gpu_memory_fraction is {asked:.3g}, but {sharers} workers share GPU "
                f"{gpus[place]}. Give at most '1/{sharers}', or leave it unset."
            )
        options.per_process_gpu_memory_fraction = asked or _SHARED_MEMORY / sharers


def claim(config: ConfigProto, *, required: bool = False) -> int:
    """Makes `config` the one that this process goes by. Returns how many GPUs it has."""
    gpus, options, eager = chosen(config), config.gpu_options, _eager_gpus()
    if required and not gpus:
        raise ConfigError(
            "Devices.require_gpu is set, but TensorFlow sees no GPU. Check nvidia-smi and "
            "CUDA_VISIBLE_DEVICES, install tensorflow[and-cuda], or drop require_gpu."
        )
    if gpus and (options.visible_device_list or len(gpus) < present()):
        options.visible_device_list = ",".join(map(str, gpus))
    memory = copy.deepcopy(options)
    memory.ClearField("visible_device_list")
    if gpus and _claimed and _claimed[0] != options:
        raise _too_late("An earlier Trainer in this process took the GPUs with other settings")
    # A program's eager mode keeps its GPUs where it would take them just as this task does.
    if eager and (eager != gpus or memory.ByteSize()):
        try:
            hide_from_eager_mode()
        except RuntimeError:
            if gpus and (eager[: len(gpus)] != gpus or memory.ByteSize()):
                raise _too_late("This program has already given the GPUs to TensorFlow") from None
    if gpus:
        _claimed[:] = [copy.deepcopy(options)]
    first = without_cluster(config)
    first.log_device_placement = False
    tf.compat.v1.Session(graph=tf.Graph(), config=first).close()
    return len(gpus)


def _eager_gpus() -> list[int]:
    """The GPUs that TensorFlow's eager context may use."""
    physical = tf.config.list_physical_devices("GPU")
    return [physical.index(device) for device in tf.config.get_visible_devices("GPU")]


def _too_late(cause: str) -> ConfigError:
    return ConfigError(
        f"{cause}, so the GPU settings of Devices cannot take effect. Run the Trainer in a process "
        "of its own, or call tf.config.set_visible_devices([], 'GPU') before any TensorFlow op."
    )
