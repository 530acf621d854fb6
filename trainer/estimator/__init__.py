"""Runs programs that were written for `tf.estimator`, as they are."""

import atexit
import importlib.util
import os
import sys

from trainer.base.quiet import import_tensorflow
from trainer.errors import ConfigError


def install() -> None:
    """Gives TensorFlow `tf.estimator` back, with the trainer behind it.

    Call it before the program's first use of `tf.estimator` or `tf.keras`. With TF_CONFIG, the
    process is one task of that cluster.
    """
    load_tensorflow()
    from trainer.estimator import patches
    from trainer.estimator.task import Task

    if not patches.is_installed():
        task = Task.from_environment()
        patches.install(task)

        @atexit.register
        def end() -> None:
            # Python sets this when an exception ends the program.
            error = vars(sys).get("last_value")
            if error:
                task.abort(error)
            else:
                task.close()


def load_tensorflow() -> None:
    """Imports TensorFlow with Keras 2 as `tf.keras`, which Estimators need."""
    if not all(map(importlib.util.find_spec, ("tensorflow_estimator", "tf_keras"))):
        raise ConfigError(
            "Estimator programs need the extra `estimator`. In the trainer's checkout, run "
            "`pip install '.[estimator]'`."
        )
    was_imported = "tensorflow" in sys.modules
    os.environ["TF_USE_LEGACY_KERAS"] = "1"
    import_tensorflow()
    if was_imported and not sys.modules["tensorflow"].keras.layers.__name__.startswith("tf_keras"):
        raise ConfigError(
            "The program has used tf.keras already, so that is Keras 3, and Estimators need "
            "Keras 2. Call trainer.estimator.install() before it imports TensorFlow."
        )
