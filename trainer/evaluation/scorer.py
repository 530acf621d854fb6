"""Scores a checkpoint on every row of the evaluation set, in a graph of its own."""

from collections.abc import Callable, Sequence

import tensorflow as tf

from trainer.base.graphs import ConfigProto, Session, host_of, without_cluster
from trainer.checkpoints.checkpoint import Checkpoint
from trainer.checkpoints.deltas import Chain
from trainer.evaluation.scoring import Scores, Scoring
from trainer.run.settings import Settings
from trainer.sources.bound import BoundSource
from trainer.variables.group import Home
from trainer.variables.inventory import Inventory
from trainer.variables.store import Store
from trainer.variables.transfer import Restorer

v1 = tf.compat.v1
_RESIDENT_BYTES = 32 << 20


class Scorer:
    """With `shards`, the weights are restored onto those devices of the server at `target`.

    Otherwise they are restored here, and a small evaluation set stays in the session. The model
    runs on `tower`.
    """

    def __init__(
        self,
        settings: Settings,
        source: BoundSource,
        inventory: Inventory,
        config: ConfigProto,
        tower: str,
        *,
        target: str = "",
        shards: Sequence[str] = (),
    ) -> None:
        self.source = source
        self._target = target
        self._config = config if target else without_cluster(config)
        self._session: Session = None
        self._graph = tf.Graph()
        self._graph.seed = settings.seed
        small = not target and source.rows * source.row_bytes <= _RESIDENT_BYTES
        with self._graph.as_default(), tf.device(host_of(tower)):
            store = Store(inventory.specs, Home("evaluation", shards or [tower]), {})
            self._restorer = Restorer(store)
            self._free = store.free()
            self._scoring = Scoring(settings, source, store, tower, resident=small)
            self._prepare = v1.tables_initializer()
        self._graph.finalize()

    def score(self, checkpoint: Checkpoint, check: Callable[[], None]) -> Scores:
        if self._session is None:
            self._session = v1.Session(self._target, self._graph, self._config)
            self._session.run(self._prepare)
        session = self._session
        try:
            self._restorer.restore(session, Chain(checkpoint))
            scores = self._scoring.score(session, self.source, checkpoint.position.step, check)
            session.run(self._free)
        except BaseException:
            self.close()
            raise
        return scores

    def close(self) -> None:
        session, self._session = self._session, None
        if session:
            session.close()
