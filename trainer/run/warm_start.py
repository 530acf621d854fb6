"""Chooses the checkpoint that a warm start's path stands for, and checks that it is whole."""

import contextlib
import logging
import os

import tensorflow as tf
from tensorflow.python.training.checkpoint_state_pb2 import CheckpointState

from trainer import storage
from trainer.checkpoints.bundle import Reader
from trainer.checkpoints.catalog import Catalog
from trainer.checkpoints.reading import ChainReader
from trainer.errors import ConfigError, TrainerError
from trainer.run.directory import RunDir, StateFile
from trainer.run.migrations import open_run
from trainer.storage import links, staging

_log = logging.getLogger(__name__)


def open_warm_start(path: str) -> Reader:
    """A run gives the weights that its result is about, and a folder its newest good ones."""
    storage.check_scheme(path)
    causes = []
    if storage.is_folder(path) and storage.exists(RunDir(path).state(StateFile.RUN).path):
        run_dir = open_run(path)
        return ChainReader(Catalog(run_dir.manifests()).choose(run_dir.chosen()))
    for prefix in _prefixes(path):
        try:
            reader = Reader(prefix)
            reader.verify()
        except TrainerError:
            raise
        except Exception as error:  # A damaged file raises anything.
            causes.append(str(getattr(error, "message", error)))
            continue
        if causes:
            _log.warning("A newer checkpoint than %s is unreadable: %s", prefix, causes[0])
        return reader
    raise ConfigError(
        f"WarmStart.checkpoint, {path}, is unreadable: {causes[0]}. Give a whole checkpoint's "
        "prefix, its folder, or a SavedModel's folder."
    )


def _prefixes(path: str) -> list[str]:
    """Lists the checkpoints that a path may stand for, newest first."""
    for prefix in (path.removesuffix(".index"), os.path.join(path, "variables/variables")):
        if storage.exists(prefix + ".index"):
            return [prefix]
    state = storage.listdir(path) and _checkpoint_state(path)
    if not state:
        return [path]
    prefixes = []
    for named in (state.model_checkpoint_path, *reversed(state.all_model_checkpoint_paths)):
        # A folder that was moved may still name its checkpoints by the old path.
        here = os.path.join(path, os.path.basename(named))
        prefixes.append(here if storage.exists(f"{here}.index") else named)
    return list(dict.fromkeys(prefixes))


def _checkpoint_state(folder: str) -> CheckpointState | None:
    """What the file `checkpoint` says."""
    if not storage.is_on_s3(folder):
        return tf.train.get_checkpoint_state(links.plain(folder))
    with staging.folder() as local, contextlib.suppress(FileNotFoundError):
        staging.download(os.path.join(folder, "checkpoint"), os.path.join(local, "checkpoint"))
        return tf.train.get_checkpoint_state(local)
    return None
