"""Runs a program's SessionRunHooks and listeners around the trainer's steps."""

import contextlib
import enum
import math
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

import numpy as np
import tensorflow as tf

from trainer.base.graphs import Node
from trainer.base.replay import Replayed
from trainer.estimator import private
from trainer.estimator.model import Sharing
from trainer.estimator.private import Behavior, Hook, Listener
from trainer.estimator.refusal import place_of, refusal
from trainer.estimator.session import HookSession
from trainer.estimator.train_step import TrainStep
from trainer.loop.steps import Tick
from trainer.run.events import Events

v1 = tf.compat.v1
Args: TypeAlias = tf.compat.v1.train.SessionRunArgs


class _Known(enum.Enum):
    """A fetch that the step need not be asked for."""

    STEP = enum.auto()
    LOSS = enum.auto()
    NOTHING = enum.auto()  # an op that every step runs
    APART = enum.auto()  # it does not depend on the batch


class Hooks:
    """Calls hooks in the program's graph, and under the `behavior` that it had chosen."""

    def __init__(
        self,
        hooks: Sequence[Hook],
        step: TrainStep,
        session: HookSession,
        behavior: Behavior,
        sharing: Sharing,
    ) -> None:
        self._hooks, self._step, self._session, self._behavior = hooks, step, session, behavior
        self._graph, spec = step.captured.graph, step.captured.spec
        self._original = Args([spec.train_op, spec.loss])
        # Only then is the loss that the trainer reports this worker's own.
        is_own_loss, self._turns = sharing.batches == 1, sharing.turns
        self._loss = spec.loss if is_own_loss and spec.loss.dtype == tf.float32 else None
        self._sources: dict[str, Node | _Known] = {}
        self._asked: list[tuple[object, list[Node], list[object]]] | None = None

    @contextlib.contextmanager
    def calling(self) -> Iterator[None]:
        with self._graph.as_default(), self._behavior.in_force():
            yield

    def start(self) -> None:
        with self.calling():
            for hook in self._hooks:
                hook.after_create_session(self._session, tf.train.Coordinator())

    def end(self) -> None:
        with self.calling():
            for hook in self._hooks:
                hook.end(self._session)

    def use(self, copies: Replayed) -> None:
        """Takes the copy of the program's ops in a new graph."""
        self._copies, self._sources, self._asked = copies, {}, None

    def quiet_steps(self, step: int) -> float | None:
        """How many steps may be taken with one call of the hooks. None if that never is so."""
        counts = [private.quiet_steps(hook, step) for hook in self._hooks]
        known = [count for count in counts if count is not None]
        return min(known, default=math.inf) if len(known) == len(counts) else None

    def before_step(self) -> Args | None:
        """What the hooks want of the trainer's graph. Until a step has come, it stays the same."""
        if self._asked is None:
            self._context = v1.train.SessionRunContext(self._original, self._session)
            with self.calling():
                wishes = [hook.before_run(self._context) for hook in self._hooks]
            self._request = self._translate(wishes)
        return self._request

    def after_step(self, tick: Tick, answer: tf.compat.v1.train.SessionRunValues | None) -> bool:
        """Gives the hooks the values of a tick's last step. Returns whether one says stop."""
        assert self._asked is not None
        step, loss = tick.step - 1, tick.loss
        asked, self._asked = self._asked, None
        known = {_Known.STEP: np.int64(step), _Known.LOSS: np.float32(loss), _Known.NOTHING: None}
        fetched = iter(answer.results if answer else ())
        options, metadata = answer[1:] if answer else (None, None)
        with self.calling():
            for hook, (structure, nodes, values) in zip(self._hooks, asked, strict=True):
                for index, source in enumerate(self._sources[node.name] for node in nodes):
                    if source is not _Known.APART:
                        values[index] = (
                            known[source] if isinstance(source, _Known) else next(fetched)
                        )
                results = _packed(structure, values)
                private.pass_steps(hook, tick.batches - 1)
                hook.after_run(self._context, v1.train.SessionRunValues(results, options, metadata))
        return bool(self._context.stop_requested)

    def _translate(self, wishes: Sequence[Args | None]) -> Args | None:
        fetches: list[Node] = []
        feeds: dict[tf.Tensor, object] = {}
        options, self._asked = None, []
        given = {key: value for w in wishes if w for key, value in (w.feed_dict or {}).items()}
        for hook, wish in zip(self._hooks, wishes, strict=True):
            structure = wish.fetches if wish else None
            flat = [] if structure is None else tf.nest.flatten(structure, expand_composites=True)
            nodes = [self._graph.as_graph_element(each) for each in flat]
            values: list[object] = []
            for node in nodes:
                source = self._source_of(node)
                values.append(self._session.run(node, given) if source is _Known.APART else None)
                fetches += [] if isinstance(source, _Known) else [source]
            self._asked.append((structure, nodes, values))
            for key, value in (wish.feed_dict or {}).items() if wish else ():
                feeds |= self._feed(hook, self._graph.as_graph_element(key), value)
            if wish and wish.options:
                options = options or v1.RunOptions()
                options.MergeFrom(wish.options)
        return Args(fetches, feeds, options) if fetches or feeds or options else None

    def _source_of(self, node: Node) -> Node | _Known:
        if node.name not in self._sources:
            source: Node | _Known = _Known.APART
            if node.name in self._session.step_tensors:
                source = _Known.STEP
            elif node is self._loss:
                source = _Known.LOSS
            elif isinstance(node, tf.Operation) and node in self._step.ops:
                source = _Known.NOTHING
            elif self._step.work.has(node):
                source = self._copies[node]
            self._sources[node.name] = source
        return self._sources[node.name]

    def _feed(self, hook: Hook, tensor: tf.Tensor, value: object) -> dict[tf.Tensor, object]:
        if tensor.op in self._session.input_ops:
            raise refusal(
                place_of(hook),
                f"a hook that feeds {tensor.name!r} to the input_fn, which is read ahead",
                "Make that placeholder in the model_fn.",
            )
        if self._turns > 1 and tensor.op in self._step.ops:
            raise refusal(
                place_of(hook),
                "a hook that feeds a step in which a worker trains several batches",
                "Lower replicas_to_aggregate to the number of workers.",
            )
        if tensor.op.type.startswith("Placeholder") or tensor.op not in self._step.ops:
            return {self._copies[tensor]: value} if self._step.work.has(tensor) else {}
        raise refusal(
            place_of(hook),
            f"a hook that feeds {tensor.name!r}",
            "Make that tensor a placeholder, or a placeholder_with_default.",
        )


def _packed(structure: object, values: Sequence[object]) -> object:
    if structure is None or not values:
        return structure
    if not tf.nest.is_nested(structure) and len(values) == 1:
        return values[0]
    found = iter(values)

    def value_of(fetch: object) -> object:
        own = [next(found) for _ in tf.nest.flatten(fetch, expand_composites=True)]
        return v1.SparseTensorValue(*own) if isinstance(fetch, tf.SparseTensor) else own[0]

    return tf.nest.map_structure(value_of, structure)


class Checkpoints:
    """Takes the checkpoints that a program asks for by its `timer`, and tells its `listeners`.

    `keep` is told the step of each.
    """

    def __init__(
        self,
        timer: tf.compat.v1.train.SecondOrStepTimer | None,
        listeners: Sequence[Listener],
        keep: Callable[[int], None],
    ) -> None:
        self._timer, self._listeners, self._keep = timer, listeners, keep
        self._last: int | None = None
        self.may_stop = bool(listeners)

    def begin(self) -> None:
        for listener in self._listeners:
            listener.begin()

    def start(self, session: HookSession, last: int) -> None:
        """Announces the checkpoint that training goes on from. The `last` may be older."""
        self.take(session, lambda: session.step)
        self._last = last
        if self._timer:
            self._timer.update_last_triggered_step(last)

    def is_due(self, step: int) -> bool:
        return bool(self._timer and self._timer.should_trigger_for_step(step))

    def steps_left(self, step: int) -> float:
        return private.steps_before(self._timer, step) if self._timer else math.inf

    def take(self, session: HookSession, save: Callable[[], int]) -> bool:
        """Has `save` write one, and give its step. Returns whether a listener says to stop."""
        for listener in self._listeners:
            listener.before_save(session, np.int64(session.step))
        is_first, self._last = self._last is None, save()
        if self._timer:
            self._timer.update_last_triggered_step(self._last)
        if not is_first:
            self._keep(self._last)
        return any([each.after_save(session, np.int64(self._last)) for each in self._listeners])

    def end(self, session: HookSession, save: Callable[[], int]) -> None:
        if session.step != self._last:
            self.take(session, save)
        for listener in self._listeners:
            listener.end(session, np.int64(session.step))


class EventWriter:
    """The part of a FileWriter that hooks use, on the `events` of the current generation."""

    events: Events

    def add_summary(self, summary: bytes | tf.compat.v1.Summary, global_step: int) -> None:
        is_text = isinstance(summary, bytes)
        self.events.summary(int(global_step), summary if is_text else summary.SerializeToString())  # type: ignore[arg-type,union-attr]
        self.events.flush_soon()

    def add_session_log(self, log: object, global_step: int) -> None:
        """The trainer marks its restarts itself."""

    def flush(self) -> None:
        """Each summary is written at once."""
