"""Scores a checkpoint on every row of the evaluation set, in a graph of its own."""

from collections.abc import Callable, Sequence

import tensorflow as tf

from trainer.base.calls import Call, finish_graph, open_session
from trainer.base.graphs import ConfigProto, host_of, without_cluster
from trainer.checkpoints.checkpoint import Chain
from trainer.checkpoints.restoring import restore
from trainer.evaluation.scoring import Scores, Scoring
from trainer.run.settings import Settings
from trainer.sources.bound import BoundSource
from trainer.tracing.inventory import Inventory
from trainer.variables.group import Home
from trainer.variables.store import Store

_RESIDENT_BYTES = 32 << 20


class Scorer:
    """A session that restores checkpoints and scores them on `tower`, until it fails or is closed.

    With `shards`, the weights are restored onto those devices of the server at `target`. Otherwise
    they are restored here, and a small evaluation set stays in the session.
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
        self.is_closed = False
        graph, home = tf.Graph(), Home("evaluation", shards or [tower])
        graph.seed = settings.seed
        is_small = not target and source.rows * source.row_bytes <= _RESIDENT_BYTES
        with graph.as_default(), tf.device(host_of(tower)):
            store = Store(inventory.specs, lambda spec: home, {})
            self._loaders = [group.loader() for group in store.groups]
            self._free = Call(store.free())
            self._session = open_session(target, config if target else without_cluster(config))
            self._scoring = Scoring(settings, source, store, tower, resident=is_small)
            finish_graph(self._session)

    def score(self, chain: Chain, check: Callable[[], None]) -> Scores:
        restore(self._loaders, chain)
        try:
            scores = self._scoring.score(self._session, self.source, chain.step, check)
            self._free()
        except BaseException:
            self.close()
            raise
        return scores

    def close(self) -> None:
        self.is_closed = True
        self._session.close()
