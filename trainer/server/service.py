"""What both protocols share: the model that is being served, and the threads that run it."""

import contextlib
import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from http import HTTPStatus

import tensorflow as tf
from tensorflow_serving.apis import get_model_metadata_pb2, get_model_status_pb2

from trainer.base.graphs import ConfigProto
from trainer.errors import ConfigError, DataError, suggestion
from trainer.run.directory import RunDir
from trainer.server.batching import Batcher
from trainer.server.endpoint import Arrays, Endpoint
from trainer.server.limits import Refusal
from trainer.server.recommending import Question, Recommendations, Recommender
from trainer.serving.following import Follower
from trainer.serving.loaded import LoadedExport
from trainer.serving.recommend.towers import ReadAs, Tower
from trainer.serving.signatures import RAW_SIGNATURE
from trainer.sources.files import File

_log = logging.getLogger(__name__)
PREDICT = tf.saved_model.PREDICT_METHOD_NAME
CLASSIFY, REGRESS = tf.saved_model.CLASSIFY_METHOD_NAME, tf.saved_model.REGRESS_METHOD_NAME


class Served:
    """One loaded model. A request keeps to the one that it began with."""

    def __init__(self, name: str, model: LoadedExport) -> None:
        self.name, self.model = name, model
        own = (each for each in model.signatures if not each.startswith("__"))
        self.endpoints = {each: Endpoint(model, each) for each in own}
        self.recommender: Recommender | None = None

    def endpoint(self, name: object, method: str) -> Endpoint:
        """With no name, it gives the default signature, or else the only one for this method."""
        found = self.endpoints.get(str(name or RAW_SIGNATURE))
        # As in TensorFlow Serving, `predict` can call a signature of any kind.
        if found and method in (PREDICT, found.method):
            return found
        usable = sorted(n for n, each in self.endpoints.items() if method in (PREDICT, each.method))
        if not name and len(usable) == 1:
            return self.endpoints[usable[0]]
        shown, verb = str(name or "")[:200], method.rpartition("/")[2]
        if not usable:
            raise DataError(f"This model has no signature to {verb} with. Call predict.")
        raise DataError(
            f"signature_name is {shown!r}. To {verb}, give one of {', '.join(usable)}."
            + suggestion(shown, usable)
        )

    def status(self) -> get_model_status_pb2.GetModelStatusResponse:
        reply = get_model_status_pb2.GetModelStatusResponse()
        reply.model_version_status.add(version=self.model.version, state="AVAILABLE", status={})
        return reply

    def signature_map(self) -> get_model_metadata_pb2.SignatureDefMap:
        return get_model_metadata_pb2.SignatureDefMap(signature_def=self.model.signatures)


class Service:
    """Serves a run's newest step under a `name`, as its `follower` finds them.

    `find_items` lists the files of any catalogue, and `read_as` says how they are written.
    """

    def __init__(
        self,
        name: str,
        run_dir: RunDir,
        config: ConfigProto,
        find_items: Callable[[], Sequence[File]] | None,
        read_as: ReadAs,
    ) -> None:
        self.name = name
        self.served: Served | None = None
        self.predicting: Batcher[Arrays, Arrays] = Batcher("predicting")
        self.recommending: Batcher[Question, Recommendations] = Batcher("recommending")
        self.follower = Follower(run_dir, config, exclusively=self._exclusively, on_load=self._take)
        self._indexing = threading.Lock()
        self._find_items, self._read_as = find_items, read_as
        self._items_problem = ""
        # Why the items could not be used with a model, which was therefore not served.
        self.refusal: ConfigError | None = None

    def find(self, name: str, version: int | None = None) -> Served:
        """The model that a request names. Only its newest version is served."""
        served = self.served
        if name != self.name:
            message = f"There is no model {name[:200]!r}. This server has {self.name!r}."
            raise Refusal(HTTPStatus.NOT_FOUND, message)
        if not served:
            message = "No export is loaded yet. Try again once /readyz says so."
            raise Refusal(HTTPStatus.SERVICE_UNAVAILABLE, message)
        if version not in (None, served.model.version):
            message = (
                f"Version {version} is not loaded. Ask for {served.model.version}, or for none."
            )
            raise Refusal(HTTPStatus.NOT_FOUND, message)
        return served

    def tend_catalogue(self) -> None:
        """Reads the items again if their files have changed, and brings any index up to date."""
        served = self.served
        if not (served and served.recommender and self._find_items):
            return
        recommender = served.recommender
        try:
            if self._find_items() != recommender.files:
                recommender = self._recommender(served)
            recommender.update_index(self._indexing)
            self._items_problem = ""
        except (ConfigError, DataError) as error:
            if str(error) != self._items_problem:
                _log.warning("%s The items stay as they were.", error)
            self._items_problem = str(error)
        served.recommender = recommender

    @contextlib.contextmanager
    def _exclusively(self) -> Iterator[None]:
        # Predictions go on until the slower work has paused.
        with self._indexing, self.recommending.lock, self.predicting.lock:
            yield

    def _take(self, model: LoadedExport) -> None:
        """Readies a new model for the calls that the old one has had, and then serves it."""
        served, earlier = Served(self.name, model), self.served
        used = [call[0] for call in earlier.model.calls] if earlier else []
        for name in {RAW_SIGNATURE, *used} & served.endpoints.keys():
            model.prepare(name, *served.endpoints[name].outputs)
        if self._find_items:
            try:
                served.recommender = self._recommender(served)
            except (ConfigError, DataError) as error:
                self.refusal = ConfigError(f"--items cannot be used: {error}")
                raise self.refusal from None
        self.served = served
        _log.info("Serving %s%s.", model.folder, f" at step {model.step:,}" if model.step else "")

    def _recommender(self, served: Served) -> Recommender:
        assert self._find_items
        item = Tower(served.model, "item", self._read_as)
        query = served.endpoints["query"]
        for name, outputs in (("query", query.outputs), ("item", item.outputs)):
            served.model.prepare(name, *outputs)
        return Recommender(query, item, self._find_items())
