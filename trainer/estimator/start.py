"""Finds what a model_dir goes on from, and makes it a run of the trainer's if it is none yet."""

import dataclasses
import os
from collections.abc import Iterator

import numpy as np
import tensorflow as tf

from trainer import storage
from trainer.checkpoints import bundle, contents
from trainer.checkpoints.catalog import Catalog
from trainer.checkpoints.manifests import FILE, MANIFEST_SUFFIX
from trainer.errors import ConfigError
from trainer.estimator.model import SCHEMA, BatchNumbers
from trainer.estimator.session import HookSession
from trainer.estimator.train_step import TrainStep
from trainer.pipeline.plan import Position
from trainer.run.directory import RunDir, RunRecord, StateFile
from trainer.run.parts import PartList, PartRecord
from trainer.sources.growing import digest_of


@dataclasses.dataclass(frozen=True)
class Start:
    """The newest ordinary checkpoint's `prefix`, if there is one, and the newest saved `step`.

    One that `is_foreign` was written by Estimator itself.
    """

    prefix: str | None = None
    step: int = 0
    is_foreign: bool = False
    has_deltas: bool = False

    @classmethod
    def find(cls, run_dir: RunDir) -> "Start":
        manifests, named = run_dir.manifests(), tf.train.latest_checkpoint(run_dir.path)
        own = manifests.finished()
        if named and not storage.exists(named + MANIFEST_SUFFIX) and not _is_own(run_dir, named):
            step = int(tf.train.load_variable(named, contents.STEP))
            if not own or step > own[-1].step:
                return cls(named, step, is_foreign=True)
            # A kill may have come between the trainer's copy of it and that file.
            if step != own[-1].step:
                raise _gone_back(run_dir, named, own[-1].step)
        if not own:
            return cls()
        ordinary = [stem for stem in own if stem.is_ordinary]
        listed = tf.train.get_checkpoint_state(run_dir.path)
        newest = manifests.prefix(ordinary[-1]) if ordinary else None
        if listed and named and newest != named and newest in listed.all_model_checkpoint_paths:
            raise _gone_back(run_dir, named, own[-1].step)
        return cls(newest, own[-1].step, has_deltas=not own[-1].is_ordinary)

    @property
    def is_new(self) -> bool:
        """Whether the trainer has yet to write its own checkpoint of it."""
        return self.is_foreign or not self.prefix

    def has_reached(self, goal: int) -> bool:
        return self.step >= goal and not self.has_deltas


def _is_own(run_dir: RunDir, prefix: str) -> bool:
    """One that has lost its manifest is damaged, and the trainer falls back from it."""
    names = dict(tf.train.list_variables(prefix)).keys()
    is_here = os.path.dirname(os.path.abspath(prefix)) == run_dir.path
    return is_here and names >= {*contents.BOOKKEEPING} and bool(run_dir.manifests().finished())


def _gone_back(run_dir: RunDir, named: str, step: int) -> ConfigError:
    return ConfigError(
        f"{run_dir.join('checkpoint')} names {named}, but the run has reached step {step:,}. To go "
        "on from that checkpoint, copy its files and the file `checkpoint` to a new model_dir."
    )


def write_first(
    run_dir: RunDir,
    start: Start,
    step: TrainStep,
    session: HookSession,
) -> None:
    """Writes the first values, or a copy of a foreign checkpoint, and leaves all others alone."""
    manifests = run_dir.manifests()
    if start.is_foreign:
        manifests.inherit(start.step)
        run_dir.state(StateFile.GENERATION).remove()
    with bundle.draft(run_dir.path) as draft:
        draft.add(_entries(step, session))
        Catalog(manifests).publish(draft, Position(start.step), keep=1)


def _entries(step: TrainStep, session: HookSession) -> Iterator[bundle.Entry]:
    """Holds few variables at a time, apart from those that others take their first values from."""
    sources = {source for name in step.variables for source in session.initial_needs(name)}
    names: list[str] = []
    size = 0
    for name, variable in [*step.variables.items(), ("", None)]:
        if names and (not variable or size > bundle.SLICE_BYTES):
            values = dict(session.values.read(names)) if session.values else {}
            values |= session.get([each for each in names if each not in values])
            session.drop([each for each in names if each not in sources])
            for each in names:
                saved_as = step.variables[each].saved_as
                yield saved_as, np.asarray(values.pop(each), saved_as.tensor.dtype.as_numpy_dtype)
            names, size = [], 0
        if variable:
            names.append(name)
            size += variable.saved_as.tensor.with_rows(len(variable.saved_as.rows)).bytes


def check_spares_all(run_dir: RunDir, start: Start) -> None:
    """Refuses to go on in a way that would write over checkpoints that Estimator has written."""
    matches = filter(None, map(FILE.fullmatch, storage.listdir(run_dir.path)))
    steps = (int(match[2]) for match in matches if match.group(1, 3) == ("ckpt", "index"))
    later = [step for step in steps if step > start.step]
    if later and start.is_new:
        raise ConfigError(
            f"{run_dir.path} has model.ckpt-{max(later)}, but its file `checkpoint` names "
            f"{start.prefix or 'none that is there'}. Write the line model_checkpoint_path: "
            f'"model.ckpt-{max(later)}" in that file, or move the later checkpoints away.'
        )


def check_is_programs(run_dir: RunDir) -> None:
    saved = run_dir.state(StateFile.RUN).read()
    if saved and saved["schema"] != SCHEMA.to_json():
        raise ConfigError(
            f"{run_dir.path} holds the run of a trainer.Model. Give the Estimator another "
            "model_dir, with warm_start_from set to this one."
        )


def write_record(run_dir: RunDir) -> None:
    """Makes the folder a run, unless it is one."""
    if run_dir.state(StateFile.RUN).read():
        return
    source = BatchNumbers()
    part = PartRecord(
        number=0,
        name="input_fn",
        digest=digest_of(None),
        rows=len(source),
        locality=dataclasses.asdict(source.read_locality()),
    )
    run_dir.write_parts(PartList([part]).records, [])
    run_dir.write_record(RunRecord(schema=SCHEMA, seed=0, warm_start=[]))
