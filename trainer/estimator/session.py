"""The session that hooks, listeners and scaffolds get, outside a step.

It runs the captured graph in this process. Before each run it fetches just the variables that the
run needs, from wherever they then are, and afterwards it hands over any that the run has written.
"""

import contextlib
import dataclasses
import threading
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Protocol, TypeAlias

import numpy as np
import tensorflow as tf

from trainer.base.graphs import ConfigProto, Node, Session, without_gpus
from trainer.base.variable_access import handles_of, written_by
from trainer.estimator.batches import Batch, Input
from trainer.estimator.refusal import here, refusal
from trainer.estimator.train_step import TrainStep, run_by
from trainer.variables.rows import destroy

v1 = tf.compat.v1
Feeds: TypeAlias = Mapping[object, object]
_STEP = "global_step"


class Values(Protocol):
    """Where the variables are. It is given their names, and may leave some out of what it reads."""

    def read(self, names: Collection[str]) -> Mapping[str, np.ndarray]: ...

    def write(self, values: Mapping[str, np.ndarray]) -> None: ...


@dataclasses.dataclass(frozen=True)
class _Needs:
    """What some fetches touch."""

    variables: set[str]
    written: set[str]
    has_step: bool
    has_tables: bool
    has_batch: bool
    starts_input: bool


class HookSession(v1.Session):  # type: ignore[name-defined]
    """While it has no `values`, variables get their first values and stay here.

    `step` is the global step. `last_batch` stands in for the input once training has ended.
    """

    def __init__(self, train_step: TrainStep, source: Input, config: ConfigProto) -> None:
        self._train_step, self._input, self.input_ops = train_step, source, source.ops
        self._side_config = without_gpus(config)
        # Folding would build every table that begins as zeros.
        self._side_config.graph_options.optimizer_options.opt_level = v1.OptimizerOptions.L0
        captured = train_step.captured
        super().__init__(graph=captured.graph, config=self._side_config)
        self.values: Values | None = None
        self.step = 0
        self.last_batch: Batch | None = None
        self.variables = {**train_step.originals, **train_step.local_variables}
        self._names = {variable.handle.name: name for name, variable in self.variables.items()}
        self.step_tensors = {captured.step_before.name, self._element(captured.step).name}
        self._needs: dict[tuple[frozenset[str], frozenset[str]], _Needs] = {}
        self._input_starts: list[tuple[object, Feeds | None]] = []
        self._has_read = self._has_tables = False
        self._present: set[str] = set()
        self._run_lock = threading.RLock()
        with captured.graph.as_default(), captured.graph.name_scope("trainer_session/"):
            own = {**self.variables, _STEP: captured.step}
            self._fed = {name: v1.placeholder(each.dtype) for name, each in own.items()}
            self._assign, self._destroy = {}, {}
            for name, variable in own.items():
                self._assign[name] = tf.raw_ops.AssignVariableOp(
                    resource=variable.handle, value=self._fed[name]
                )
                self._destroy[name] = destroy(variable)
            self._tables = v1.tables_initializer()
            scaffold = captured.spec.scaffold
            self._local_init = scaffold.local_init_op or v1.train.Scaffold.default_local_init_op()

    def run(
        self,
        fetches: object,
        feed_dict: Feeds | None = None,
        options: tf.compat.v1.RunOptions | None = None,
        run_metadata: tf.compat.v1.RunMetadata | None = None,
    ) -> object:
        wanted = [self._element(each) for each in tf.nest.flatten(fetches, expand_composites=True)]
        if not (feed_dict or tf.nest.is_nested(fetches)) and wanted[0].name in self.step_tensors:
            return np.int64(self.step)
        feeds = dict(feed_dict or {})
        with self._run_lock:
            needs = self._needs_of(wanted, feeds)
            if needs.starts_input:
                self._note_input_start(fetches, feed_dict)
            if needs.has_batch:
                feeds |= self._batch_feeds()
            self._bring(needs)
            result = super().run(fetches, feeds, options, run_metadata)
            self._present |= needs.written
            if self.values:
                if needs.written:
                    self.values.write(self.get(needs.written))
                self.drop((needs.variables | needs.written) & self._train_step.originals.keys())
        return result

    def get(self, names: Collection[str]) -> dict[str, np.ndarray]:
        """The values that some variables have here. Those that have none get their first."""
        self._initialize(names)
        return dict(super().run({name: self.variables[name] for name in names}))

    def put(self, values: Mapping[str, np.ndarray]) -> None:
        feeds = {self._fed[name]: value for name, value in values.items()}
        super().run([self._assign[name] for name in values], feeds)
        self._present |= values.keys()

    def drop(self, names: Collection[str]) -> None:
        if names:
            super().run([self._destroy[name] for name in names])
        self._present.difference_update(names)

    def initial_needs(self, name: str) -> set[str]:
        """The other variables from which one takes its first value."""
        return self._needs_of([self.variables[name].initializer], {}).variables - {name}

    @contextlib.contextmanager
    def for_input(self) -> Iterator[Session]:
        """Another session, in which the input is at its beginning."""
        self._has_read, coordinator = True, tf.train.Coordinator()
        with contextlib.closing(v1.Session(graph=self.graph, config=self._side_config)) as session:
            session.run(self._local_init)
            for fetches, feeds in self._input_starts:
                session.run(fetches, feeds)
            for runner in self.graph.get_collection(v1.GraphKeys.QUEUE_RUNNERS):
                runner.create_threads(session, coordinator, daemon=True, start=True)
            try:
                yield session
            except tf.errors.OutOfRangeError:
                # A queue is closed when its runner fails, too.
                coordinator.raise_requested_exception()
                raise
            finally:
                coordinator.request_stop()

    def _element(self, fetch: object) -> Node:
        return self.graph.as_graph_element(fetch)

    def _needs_of(self, wanted: Sequence[Node], feeds: Feeds) -> _Needs:
        fed = [self._element(key) for key in tf.nest.flatten(list(feeds), expand_composites=True)]
        key = frozenset(each.name for each in wanted), frozenset(each.name for each in fed)
        if key not in self._needs:
            step = self._train_step
            ops = run_by([each for each in wanted if each.name not in key[1]], [*fed, *step.batch])
            if not ops.isdisjoint(step.writes):
                raise refusal(
                    here(),
                    "a hook that runs part of the train_op by itself",
                    "Ask for what the step computes in before_run.",
                )
            taken = {given.name for op in ops for given in op.inputs} | key[0]
            written = {h.name for op in ops for h in written_by(op)} & self._names.keys()
            read = {h.name for op in ops if op.type != "AssignVariableOp" for h in handles_of(op)}
            self._needs[key] = _Needs(
                variables={self._names[name] for name in read & self._names.keys()},
                written={self._names[name] for name in written},
                has_step=step.captured.step.op in ops,
                has_tables=any(op.type.startswith("LookupTable") for op in ops),
                has_batch=any(each.name in taken - key[1] for each in step.batch),
                starts_input=any(op.type == "MakeIterator" for op in ops),
            )
        return self._needs[key]

    def _note_input_start(self, fetches: object, feeds: Feeds | None) -> None:
        if self._has_read:
            raise refusal(
                here(),
                "a hook that starts the input again during training",
                "Repeat the dataset instead, or call `train` again.",
            )
        self._input_starts.append((fetches, feeds))

    def _batch_feeds(self) -> Feeds:
        if self.last_batch is None:
            raise refusal(
                here(),
                "a hook that computes on a batch outside a step, which would take it from training",
                "Ask for that tensor in before_run.",
            )
        return self._input.feeds(self.last_batch)

    def _bring(self, needs: _Needs) -> None:
        if needs.has_step:
            self.put({_STEP: np.asarray(self.step)})
        if needs.has_tables and not self._has_tables:
            self._has_tables = True
            super().run(self._tables)
        if self.values and needs.variables:
            self.put(self.values.read(needs.variables))
        self._initialize(needs.variables)

    def _initialize(self, names: Collection[str]) -> None:
        absent = {*names} - self._present
        for source in {source for name in absent for source in self.initial_needs(name)}:
            self._initialize([source])
        absent -= self._present
        if absent:
            self.put({_STEP: np.asarray(self.step)})
            feeds = self._train_step.captured.spec.scaffold.init_feed_dict
            super().run([self.variables[name].initializer for name in absent], feeds)
            self._present |= absent
