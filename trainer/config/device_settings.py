"""Devices for the commands that work on a run from outside it: evaluate, export and predict."""

from trainer import storage
from trainer.cluster import gpus
from trainer.config.text import ConfigText, Reference
from trainer.devices import SETTINGS, Devices
from trainer.errors import ConfigError, suggestion

_NAMES = ("Devices", "trainer.Devices")


def devices_outside_the_job(text: ConfigText, saved_path: str) -> Devices:
    """The evaluator's settings, read from the text alone, since `predict` imports no model.

    What the command itself is given counts as the evaluator's own.
    """
    bound = text.value("Trainer.devices")
    scope = bound.name.rpartition("/")[0] if isinstance(bound, Reference) else ""
    common: dict[str, object] = {}
    own: dict[str, object] = {}
    for binding in (binding for binding in text.bindings if binding.selector in _NAMES):
        if binding.parameter not in (*SETTINGS, "json_file"):
            raise ConfigError(
                f"Devices has no setting {binding.parameter!r} ({binding.place})."
                + suggestion(binding.parameter, SETTINGS)
            )
        is_saved = binding.place.startswith(saved_path)
        value = text.followed(binding.value)
        # The run's own JSON file may be far away by now, and only gin can evaluate a reference.
        if (
            value is None
            or isinstance(value, Reference)
            or (is_saved and _is_gone(binding.parameter, value))
        ):
            continue
        if binding.scope == "evaluator" or (binding.scope in ("", scope) and not is_saved):
            own[binding.parameter] = value
        elif binding.scope in ("", scope):
            common[binding.parameter] = value
    devices = Devices(**common)  # type: ignore[arg-type]
    # A job that needed a GPU to train can be scored on a machine that has none.
    devices = (devices if gpus.present() else devices.changed({"require_gpu": False})).changed(own)
    return devices.as_evaluator()


def _is_gone(parameter: str, value: object) -> bool:
    return parameter == "json_file" and not storage.exists(str(value))
