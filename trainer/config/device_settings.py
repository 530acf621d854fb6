"""Devices for the commands that work on a run from outside it: evaluate, export and predict."""

from trainer import storage
from trainer.cluster import gpus
from trainer.config.text import ConfigText, Reference
from trainer.devices import SETTINGS, Devices
from trainer.errors import ConfigError, suggestion

_NAMES = ("Devices", "trainer.Devices")


def devices_outside_the_job(text: ConfigText, saved_path: str) -> Devices:
    """The evaluator's settings as the run saved them, with the command's own on top.

    They are read from the text alone, since `predict` imports no model.
    """
    bound = text.value("Trainer.devices")
    scope = bound.name.rpartition("/")[0] if isinstance(bound, Reference) else ""
    saved: dict[str, object] = {}
    evaluators: dict[str, object] = {}
    given: dict[str, object] = {}
    for binding in (binding for binding in text.bindings if binding.selector in _NAMES):
        if binding.parameter not in (*SETTINGS, "json_file"):
            raise ConfigError(
                f"Devices has no setting {binding.parameter!r} ({binding.place})."
                + suggestion(binding.parameter, SETTINGS)
            )
        value = text.resolve(binding.value)
        # Only gin can evaluate a reference.
        if value is None or isinstance(value, Reference):
            continue
        if binding.scope not in ("", scope, "evaluator"):
            continue
        if not binding.place.startswith(saved_path):
            given[binding.parameter] = value
        # The run's own JSON file may be far away by now.
        elif binding.parameter != "json_file" or storage.exists(str(value)):
            settings = evaluators if binding.scope == "evaluator" else saved
            settings[binding.parameter] = value
    devices = Devices(**saved).changed(evaluators)  # type: ignore[arg-type]
    # A run that needed or named GPUs can be scored on a machine that has none.
    if not gpus.present():
        devices = devices.changed({"require_gpu": None, "visible_device_list": None})
    devices = devices.changed(given)
    counts = dict(devices.config_for("evaluator", 1).device_count)
    names_gpus = given.get("visible_device_list", "") not in ("", [])
    if names_gpus and "device_count" not in given and counts.get("GPU") == 0:
        raise ConfigError(
            "Devices.visible_device_list cannot take effect, because the run's device_count has "
            "GPU 0. Drop it, or add --gin.Devices.device_count={}."
        )
    # The command's task is a worker, which would otherwise take a GPU unasked.
    return devices.changed({"device_count": counts})
