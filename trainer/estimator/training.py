"""One call of `train` on one worker: a job of the trainer's, with the program as its extension."""

import dataclasses
import logging
import math
import os
import time
from collections.abc import Callable, Collection, Sequence

import tensorflow as tf

from trainer import storage
from trainer.base.graphs import ConfigProto
from trainer.base.hashing import stable_seed
from trainer.checkpoints.catalog import Catalog
from trainer.checkpoints.manifests import Stem
from trainer.cluster.topology import Topology
from trainer.errors import DataError
from trainer.estimator import private, start
from trainer.estimator.batches import Batches, Input, Notes
from trainer.estimator.capture import as_copyable, capture, with_counter
from trainer.estimator.checks import check_input, saver_of
from trainer.estimator.hooks import Checkpoints, EventWriter, Hooks
from trainer.estimator.journal import Call, Journal
from trainer.estimator.model import ProgramModel, Sharing
from trainer.estimator.private import Behavior, Estimator, Hook, Listener
from trainer.estimator.refusal import here, refusal
from trainer.estimator.session import HookSession
from trainer.estimator.start import Start
from trainer.estimator.train_step import TrainStep
from trainer.estimator.values import LiveValues, SavedValues
from trainer.hooks import Hook as TrainersHook
from trainer.loop.steps import Every, Observer, Tick
from trainer.roles.extension import Controls
from trainer.updates.base import Updates

v1 = tf.compat.v1
_log = logging.getLogger(__name__)
_IDLE_SECS, _COMPARING_SECS = 0.02, 2.0
# What the trainer records as the cause when a program's hook or its input ends a job.
STOPPER = TrainersHook()


@dataclasses.dataclass(frozen=True)
class Request:
    """The arguments of `train`, and the `behavior` that the program had chosen by then."""

    estimator: Estimator
    input_fn: object
    hooks: Sequence[Hook]
    listeners: Sequence[Listener]
    steps: int | None
    max_steps: int | None
    behavior: Behavior


class Training(Observer):
    """The trainer's extension for one call, and the observer of its steps.

    Making one builds the program's graph, and refuses what cannot be run. Then call `open`, run
    the job, and call `finish`. The `seed` is for a program that has none. `on_prepare` records the
    call, once the master has the run to itself.
    """

    def __init__(
        self,
        request: Request,
        call: Call,
        topology: Topology,
        journal: Journal,
        seed: int,
        on_prepare: Callable[[], None],
    ) -> None:
        self._request, self._call, self._topology = request, call, topology
        self._journal, self._run_dir, self._on_prepare = journal, journal.run_dir, on_prepare
        self._rank, workers = topology.workers.index(topology.task), len(topology.workers)
        self._counter = f"trainer/batches/{call.serial}_of_{workers}"
        self._inputs = self._run_dir.join("state", "inputs", os.path.basename(self._counter))
        input_seed = stable_seed(seed, f"input {self._rank} from step {call.start}")
        with request.behavior.in_force():
            captured = capture(request.estimator, request.input_fn, seed, input_seed)
            self._captured = captured = with_counter(captured, self._counter, workers)
            with captured.graph.as_default(), as_copyable(captured.recorder):
                self._hook_list = self._begin_hooks()
        self.step = TrainStep(captured, is_distributed=workers > 1)
        if topology.is_master:
            with captured.graph.as_default(), request.behavior.in_force():
                self._meta_graph = self._export_meta_graph()
        self._input = Input(captured.graph, self.step.batch)
        check_input(self._input, [captured.step, *self.step.originals.values()])
        self.replicas = captured.recorder.replicas
        self.loss: float | None = None

    def open(self, config: ConfigProto, *, is_exact: bool) -> ProgramModel:
        """Gives the variables their first values, if they are new, and starts the hooks."""
        workers, scaffold = len(self._topology.workers), self._captured.spec.scaffold
        turns = math.ceil((self.replicas or 1) / workers)
        self.sharing = Sharing(self._rank, workers, turns, is_exact)
        self._start = Start.find(self._run_dir)
        if not self._start.prefix:
            with self._captured.graph.as_default():
                private.warm_start(self._request.estimator)
        self._session = session = HookSession(self.step, self._input, config)
        most = (self._call.goal - self._call.start) * turns
        self._batches = Batches(
            self._input, session.for_input, self._inputs, self._rank, turns, most
        )
        self._hooks = Hooks(
            self._hook_list,
            self.step,
            session,
            self._request.behavior,
            self.sharing,
        )
        self._saved = self._use_saved(self._start)
        with self._hooks.calling():
            if not self._start.prefix and scaffold.init_op is not None:
                session.run(scaffold.init_op, scaffold.init_feed_dict)
            if not self._start.prefix and scaffold.init_fn:
                session.get([name for name in self.step.variables if session.initial_needs(name)])
                scaffold.init_fn(session)
            if scaffold.local_init_op is not None:
                session.run(scaffold.local_init_op)
        self._hooks.start()
        self._model = ProgramModel(
            self.step,
            self._counter,
            self.sharing,
            self._batches.at,
            is_watched=self._hooks.quiet_steps(0) is None,
        )
        return self._model

    def prepare(self, catalog: Catalog) -> None:
        """Until the call is in the journal, no other task joins the job."""
        run_dir, found = self._run_dir, self._start
        with storage.writing(run_dir.path):
            if found.is_new:
                start.write_first(run_dir, found, self.step, self._session)
                self._saved = self._use_saved(Start.find(run_dir))
            start.write_record(run_dir)
            for name in {*storage.listdir(os.path.dirname(self._inputs))}:
                if name != os.path.basename(self._inputs):
                    storage.remove(os.path.join(os.path.dirname(self._inputs), name))
        self._on_prepare()
        if found.is_new:
            self._keep(found.step)
        with self._hooks.calling():
            self._checkpoints.start(
                self._session, max([*self._journal.entries.recent, self._call.start])
            )
        _log.info("%s", self._input.promise())

    def kept_steps(self) -> Collection[int]:
        return [*self._journal.entries.recent, *self._journal.entries.lasting]

    def build(self, updates: Updates) -> Callable[[Controls], Observer]:
        live = LiveValues(self.step, self._counter, updates, self._model.local_variables)
        copies = self._model.copies

        def begin(controls: Controls) -> Observer:
            session, self._live, live.controls = self._session, live, controls
            self._controls, self._has_stepped = controls, False
            self._comparing: Every | None = Every(updates.step, None, _COMPARING_SECS)
            is_first = self._topology.is_master and updates.step == self._call.start
            live.write(session.get(self._model.local_variables))
            live.write(self._saved.changes if self._saved and is_first else {})
            session.values, session.step = live, updates.step
            if controls.events:
                self._writer.events = controls.events
            self._hooks.use(copies)
            count, sharing = live.counts()[self._rank], self.sharing
            self._batches.seek(count, updates.step * sharing.turns if sharing.is_exact else count)
            return self

        return begin

    def limit(self, step: int) -> int:
        batches, sharing = self._batches, self.sharing
        at_hand = (batches.available - batches.asked - 1 - sharing.is_together) // sharing.turns
        return step + int(max(min(at_hand, self._quiet_steps(step)), 1))

    def is_ready(self, step: int) -> bool:
        batches, sharing = self._batches, self.sharing
        wanted = batches.asked + sharing.turns
        if self._input.is_in_python:
            sure = 1 if self._checkpoints.may_stop else max(self._quiet_steps(step), 1)
            batches.expect(batches.asked + sure * sharing.turns + sharing.is_together)
        # The master must hear of an input's end by the step that trains its last batch.
        if not batches.is_known(wanted + sharing.is_together):
            return False
        if wanted < batches.available:
            return True
        counts = self._live.counts()
        # Only the master waits until its step has been applied.
        own = batches.asked + 1 if sharing.is_together and self._has_stepped else counts[self._rank]
        batches.check(own + sharing.turns - 1)
        if own < batches.available:
            return True
        if self._topology.is_master and self._have_all_ended(counts):
            self._stop(step)
            return False
        if not sharing.is_together:
            time.sleep(_IDLE_SECS)
        elif not batches.notes.first:
            raise DataError(
                f"The input_fn gives {self._topology.task} no batch, and every worker takes part "
                "in each step. Give each worker some data, or use fewer."
            )
        return sharing.is_together

    def request(self, step: int) -> tf.compat.v1.train.SessionRunArgs | None:
        self._session.step = step
        return self._hooks.before_step()

    def after(self, tick: Tick) -> None:
        self._session.step, wants_stop = tick.step, False
        if tick.batches:
            self._has_stepped, self.loss = True, tick.loss
            wants_stop = self._hooks.after_step(tick, tick.answers.get(self))
        save = self._controls.save
        if wants_stop:
            # Before the checkpoint of this step, since a restart from it must know.
            self._stop(tick.step)
        if save and self._checkpoints.is_due(tick.step):
            with self._hooks.calling():
                is_stopped = self._checkpoints.take(self._session, lambda: self._save(save))
            if is_stopped:
                self._stop(tick.step)
        if save and self._comparing and self._comparing.is_due(tick.step):
            self._compare_inputs()
        if tick.batches and tick.step >= self._call.goal:
            self._fetch_local_variables()

    def finish(self) -> int:
        """Ends the hooks, once the job has finished. Returns the step that it reached."""
        found, session = Start.find(self._run_dir), self._session
        saved = self._use_saved(found)
        session.last_batch = self._batches.latest
        self._batches.close()
        if self._topology.is_master:
            self._compare_inputs()
            self._keep(found.step)
            catalog = Catalog(self._run_dir.manifests())
            with storage.writing(self._run_dir.path):
                catalog.prune([step for step in catalog.steps() if step in self.kept_steps()])

            def as_it_is() -> int:
                for name in saved.changes if saved else ():
                    raise refusal(
                        here(),
                        f"a listener that writes {name!r} before the last checkpoint",
                        "Save a copy with a Saver of your own, in after_save.",
                    )
                return found.step

            with self._hooks.calling():
                self._checkpoints.end(session, as_it_is)
        self._hooks.end()
        session.close()
        return found.step

    def _begin_hooks(self) -> list[Hook]:
        """Gathers the hooks in Estimator's order. Those that save become `_checkpoints`."""
        request, captured, self._writer = self._request, self._captured, EventWriter()
        spec, config = captured.spec, request.estimator.config
        if not any(each.op.name == "loss" for each in v1.get_collection(v1.GraphKeys.SUMMARIES)):
            v1.summary.scalar("loss", spec.loss)
        v1.add_to_collection(v1.GraphKeys.LOSSES, spec.loss)
        chiefs, logs = list(spec.training_chief_hooks), []
        if every := config.log_step_count_steps:
            chiefs.append(v1.train.StepCounterHook(every, summary_writer=self._writer))
            logs.append(
                v1.train.LoggingTensorHook({"loss": spec.loss, "step": captured.step}, every)
            )
        if every := config.save_summary_steps:
            merged = spec.scaffold.summary_op
            merged = v1.summary.merge_all() if merged is None else merged
            chiefs.append(v1.train.SummarySaverHook(every, None, None, self._writer, None, merged))
        own = [*captured.input_hooks, *request.hooks, *logs, *spec.training_hooks]
        savers = [h for h in (*own, *chiefs) if isinstance(h, v1.train.CheckpointSaverHook)]
        self._choose_checkpoints(savers)
        # The trainer saves the weights, and its place in the input.
        dropped = [*savers, *(h for h in own if type(h).__name__ == "CheckpointInputPipelineHook")]
        # Every worker begins the chief's hooks too, so that all have any variables that they make.
        for hook in (each for each in (*chiefs, *own) if each not in dropped):
            hook.begin()
            if isinstance(hook, v1.train.StopAtStepHook):
                private.count_from(hook, self._call.start)
        self._checkpoints.begin()
        hooks = [*chiefs, *own] if self._topology.is_master else own
        return [hook for hook in hooks if hook not in dropped]

    def _choose_checkpoints(self, savers: Sequence[Hook]) -> None:
        config, listeners = self._request.estimator.config, list(self._request.listeners)
        periods = (config.save_checkpoints_secs, config.save_checkpoints_steps)
        timer = v1.train.SecondOrStepTimer(*periods) if any(periods) else None
        for hook in savers:
            folder, timer, own = private.saving_of(hook)
            listeners = [*own, *(each for each in listeners if each not in own)]
            if savers[1:] or os.path.abspath(folder) != os.path.abspath(config.model_dir):
                raise refusal(
                    here(),
                    "a CheckpointSaverHook for another folder than the model_dir, or two of them",
                    "Copy the checkpoints that you want in a listener's after_save.",
                )
        if listeners and not timer:
            raise refusal(
                here(),
                "saving_listeners with no checkpoints",
                "Set RunConfig's save_checkpoints_steps or save_checkpoints_secs.",
            )
        saver = saver_of(self._captured.spec)
        self._retention = (config.keep_checkpoint_max, config.keep_checkpoint_every_n_hours)
        self._retention = private.kept_by(saver) if saver else self._retention
        is_master = self._topology.is_master
        self._checkpoints = Checkpoints(timer, listeners if is_master else [], self._keep)

    def _export_meta_graph(self) -> bytes:
        """Programs import the .meta file beside a checkpoint, as to freeze a model."""
        own = [each for each in v1.global_variables() if each.op.name != self._counter]
        saver = saver_of(self._captured.spec) or v1.train.Saver(own, sharded=True)
        return bytes(saver.export_meta_graph().SerializeToString())

    def _use_saved(self, found: Start) -> SavedValues | None:
        """Lets the hooks see a checkpoint."""
        saved = SavedValues(self.step, found.prefix, self._counter) if found.prefix else None
        if saved:
            saved.check_fits()
        self._session.values, self._session.step = saved, found.step
        return saved

    def _save(self, save: Callable[[], object]) -> int:
        with Behavior().in_force():
            return int(save().step)  # type: ignore[attr-defined]

    def _keep(self, step: int) -> None:
        self._journal.keep(step, *self._retention)
        prefix = self._run_dir.manifests().prefix(Stem(step))
        if storage.exists(f"{prefix}.index"):
            storage.write_bytes(f"{prefix}.meta", self._meta_graph, durable=False)

    def _quiet_steps(self, step: int) -> float:
        """How many steps may pass before a hook or a listener has to be called."""
        saving = self._checkpoints.steps_left(step) if self._controls.save else math.inf
        return min(saving, self._hooks.quiet_steps(step) or 0)

    def _stop(self, step: int) -> None:
        if self._topology.is_master:
            self._fetch_local_variables()
            self._controls.stop(STOPPER, step)
        else:
            # As under Estimator, the others go on.
            self._batches.end_at(self._batches.asked + 1)

    def _fetch_local_variables(self) -> None:
        """A hook's `end` may read them, when the job's session has closed."""
        if self._model.local_variables:
            self._session.put(self._live.read(self._model.local_variables))

    def _all_notes(self) -> list[Notes]:
        others = range(1, self.sharing.workers)
        return [self._batches.notes, *(Notes.read(self._inputs, rank) for rank in others)]

    def _have_all_ended(self, counts: Sequence[int]) -> bool:
        pairs = zip(self._all_notes(), counts, strict=True)
        return all(notes.length is not None and count >= notes.length for notes, count in pairs)

    def _compare_inputs(self) -> None:
        if not getattr(self, "_comparing", None):
            return
        firsts = [notes.first for notes in self._all_notes()]
        self._comparing = None if all(firsts) else Every(0, None, _COMPARING_SECS)
        if all(firsts) and len(firsts) > 1 and len({*firsts}) == 1 and self.step.batch:
            _log.warning(
                "Each worker reads its own input_fn, as under Estimator, and all begin with the "
                "same batch. To share the rows out, shard the dataset by the task in the RunConfig."
            )
