"""`Predictor`: predictions in Python, from a run's directory."""

import os

import numpy as np

from trainer import storage
from trainer.base import checks
from trainer.base.quiet import quiet_tensorflow
from trainer.devices import Devices
from trainer.run.directory import RunDir
from trainer.serving.following import Follower
from trainer.serving.predict import frames
from trainer.serving.predict.signature import Signature, claim_devices
from trainer.sources.chunks import concatenate_padded


class Predictor:
    """The newest model that a run has published, as it is when this is made. `step` is its step.

    `signature` names one of the model's own signatures.
    """

    def __init__(
        self,
        train_dir: str | os.PathLike[str],
        signature: str | None = None,
        *,
        devices: Devices | None = None,
    ) -> None:
        path = checks.path("train_dir", train_dir)
        storage.check_scheme(path)
        devices = checks.of_class("devices", devices, Devices, "Devices") or Devices()
        with quiet_tensorflow():
            model = Follower(RunDir(path), claim_devices(devices)).require_newest()
        self._signature = Signature(model, signature, "signature")
        self.step = model.step

    def predict(self, rows: frames.Rows) -> dict[str, np.ndarray]:
        """Gives an array for each output, from a dict of columns, a DataFrame or an Arrow table.

        The values are read as a file's would be. Text comes back as `str`.
        """
        parts = [self._signature.predict(chunk) for chunk in frames.chunks(rows, self._signature)]
        outputs = concatenate_padded(parts) if parts else self._signature.no_outputs()
        decode = np.frompyfunc(lambda text: text.decode(errors="replace"), 1, 1)
        return {
            n: decode(values) if values.dtype == object else values for n, values in outputs.items()
        }
