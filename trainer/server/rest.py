"""TensorFlow Serving's REST protocol, with `:recommend`, the probes and the metrics."""

import asyncio
import base64
import functools
import json
import time
from collections.abc import Awaitable, Callable, Mapping
from http import HTTPStatus
from typing import TypeAlias

import numpy as np
import orjson
import prometheus_client
from google.protobuf import json_format
from google.protobuf.message import Message
from starlette.applications import Starlette
from starlette.convertors import StringConvertor, register_url_convertor
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from trainer.errors import DataError
from trainer.server import examples, limits
from trainer.server.batching import Answer, Batcher, Job, Question
from trainer.server.endpoint import Arrays
from trainer.server.limits import Refusal
from trainer.server.metrics import Metrics
from trainer.server.service import CLASSIFY, PREDICT, REGRESS, Served, Service

Body: TypeAlias = Mapping[str, object]
# A reply's JSON, and the step that it is from.
Reply: TypeAlias = tuple[object, int | None]
_MODEL = "/v1/models/{name:model}"


class _ModelName(StringConvertor):
    regex = "[^/:]+"


register_url_convertor("model", _ModelName())


class RestApi:
    """The REST routes of a service, as an `app` for an ASGI server."""

    def __init__(self, service: Service, metrics: Metrics) -> None:
        self._service, self._metrics = service, metrics
        calls = {
            "predict": self._predict,
            "recommend": self._recommend,
            "classify": self._classify,
            "regress": self._regress,
        }
        routes = []
        for model in (_MODEL, _MODEL + "/versions/{version:int}"):
            routes += [self._route(f"{model}:{name}", name, calls[name], "POST") for name in calls]
            routes.append(self._route(f"{model}/metadata", "metadata", _metadata, "GET"))
            routes.append(self._route(model, "status", _status, "GET"))
        routes += [
            Route("/healthz", self._health),
            Route("/readyz", self._readiness),
            Route("/metrics", self._report),
        ]
        self.app = Starlette(routes=routes, exception_handlers={HTTPException: self._unrouted})

    def _route(
        self, path: str, name: str, call: Callable[[Served, Body], Awaitable[Reply]], method: str
    ) -> Route:
        async def respond(request: Request) -> Response:
            began, names = time.monotonic(), request.path_params
            try:
                body = await _read(request) if method == "POST" else {}
                content, step = await call(
                    self._service.find(names["name"], names.get("version")), body
                )
                response = _response(content, step)
            except Exception as error:
                refusal = Refusal.of(error)
                self._metrics.count(name, time.monotonic() - began, refusal.status)
                return _response({"error": str(refusal)}, self._step, refusal.status)
            self._metrics.count(name, time.monotonic() - began)
            return response

        return Route(path, respond, methods=[method])

    @property
    def _step(self) -> int | None:
        return self._service.served.model.step if self._service.served else None

    async def _predict(self, served: Served, body: Body) -> Reply:
        endpoint = served.endpoint(body.get("signature_name"), PREDICT)
        if ("instances" in body) == ("inputs" in body):
            raise DataError('Give either "instances", for rows, or "inputs", for columns.')
        is_rows = "instances" in body
        inputs = (
            endpoint.from_instances(body["instances"])
            if is_rows
            else endpoint.from_columns(body["inputs"])
        )
        job = endpoint.job(inputs)
        outputs, step = await _answer(self._service.predicting, job)
        values = {name: _as_json(name, each) for name, each in outputs.items()}
        lone = next(iter(values.values())) if len(values) == 1 else None
        if not is_rows:
            return {"outputs": values if lone is None else lone}, step
        if any(each.shape[:1] != (job.rows,) for each in outputs.values()):
            raise DataError('This signature has no output for each row. Call it with "inputs".')
        if lone is not None:
            return {"predictions": lone}, step
        rows = zip(*values.values(), strict=True)
        return {"predictions": [dict(zip(values, row, strict=True)) for row in rows]}, step

    async def _classify(self, served: Served, body: Body) -> Reply:
        outputs, step = await self._run_examples(served, body, CLASSIFY)
        rows = zip(outputs["classes"], outputs["scores"], strict=True)
        results = [[*zip(map(bytes.decode, names), scores, strict=True)] for names, scores in rows]
        return {"results": results}, step

    async def _regress(self, served: Served, body: Body) -> Reply:
        outputs, step = await self._run_examples(served, body, REGRESS)
        return {"results": outputs["outputs"].ravel()}, step

    async def _run_examples(
        self, served: Served, body: Body, method: str
    ) -> tuple[Arrays, int | None]:
        endpoint = served.endpoint(body.get("signature_name"), method)
        rows = examples.from_json(body, served.endpoint(None, PREDICT))
        inputs = {"inputs": np.array(rows, object)}
        return await _answer(self._service.predicting, endpoint.job(inputs))

    async def _recommend(self, served: Served, body: Body) -> Reply:
        if not served.recommender:
            raise Refusal(HTTPStatus.NOT_FOUND, "To recommend, start the server with --items.")
        found, step = await _answer(self._service.recommending, served.recommender.job(body))
        return {"predictions": found}, step

    async def _health(self, request: Request) -> Response:
        return PlainTextResponse("ok\n")

    async def _readiness(self, request: Request) -> Response:
        if self._service.served:
            return PlainTextResponse("ok\n")
        return PlainTextResponse("No export is loaded yet.\n", HTTPStatus.SERVICE_UNAVAILABLE)

    async def _report(self, request: Request) -> Response:
        return Response(self._metrics.text(), media_type=prometheus_client.CONTENT_TYPE_LATEST)

    async def _unrouted(self, request: Request, error: Exception) -> Response:
        assert isinstance(error, HTTPException)
        path = f"/v1/models/{self._service.name}"
        message = f"{error.detail}. POST to {path}:predict, or GET {path}/metadata."
        return _response({"error": message}, self._step, error.status_code)


async def _status(served: Served, body: Body) -> Reply:
    return _as_dict(served.status()), served.model.step


async def _metadata(served: Served, body: Body) -> Reply:
    spec = {"name": served.name, "signature_name": "", "version": str(served.model.version)}
    metadata = {"signature_def": _as_dict(served.signature_map())}
    return {"model_spec": spec, "metadata": metadata}, served.model.step


async def _read(request: Request) -> Body:
    size = int(request.headers.get("content-length", 0))
    limits.check_count("bytes", size, limits.MOST_BYTES)
    data = bytearray()
    try:
        async with asyncio.timeout(limits.PATIENCE_SECS):
            async for piece in request.stream():
                data += piece
                limits.check_count("bytes or more", len(data), limits.MOST_BYTES)
        body = json.loads(data)
    except (TimeoutError, ClientDisconnect):
        raise Refusal(HTTPStatus.REQUEST_TIMEOUT, "The request's body did not arrive.") from None
    except RecursionError:
        raise DataError("The JSON is nested too deeply. Give each input its own shape.") from None
    except ValueError as error:
        raise DataError(f"The request is not JSON: {error}.") from None
    if not isinstance(body, dict):
        raise DataError('The request must be a JSON object, such as {"instances": [...]}.')
    return body


async def _answer(
    batcher: Batcher[Question, Answer], job: Job[Question, Answer]
) -> tuple[Answer, int | None]:
    loop = asyncio.get_running_loop()
    future: asyncio.Future[tuple[Answer, int | None] | Exception] = loop.create_future()
    batcher.submit(job, functools.partial(loop.call_soon_threadsafe, future.set_result))  # type: ignore[arg-type]
    answer = await future
    if isinstance(answer, Exception):
        raise answer
    return answer


def _as_json(name: str, values: np.ndarray) -> np.ndarray | list[object]:
    """An output in a form that orjson writes."""
    if values.dtype == object:
        return _texts(values.tolist(), is_binary=name.endswith("_bytes"))  # type: ignore[return-value]
    if not values.ndim:
        return values.tolist()  # type: ignore[no-any-return]
    return values if values.dtype.kind in "biuf" else values.astype(np.float32)


def _texts(value: bytes | list[object], *, is_binary: bool) -> object:
    if isinstance(value, list):
        return [_texts(each, is_binary=is_binary) for each in value]  # type: ignore[arg-type]
    return (
        {"b64": base64.b64encode(value).decode()} if is_binary else value.decode(errors="replace")
    )


def _plain(value: object) -> object:
    """For what orjson does not know: an array with gaps, or an item's id such as a Decimal."""
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else str(value)


def _as_dict(message: Message) -> object:
    return json_format.MessageToDict(
        message, always_print_fields_with_no_presence=True, preserving_proto_field_name=True
    )


def _response(content: object, step: int | None, status: int = HTTPStatus.OK) -> Response:
    if status != HTTPStatus.OK:
        # A message may quote half of a character, which orjson refuses.
        data = json.dumps(content).encode()
    else:
        data = orjson.dumps(content, default=_plain, option=orjson.OPT_SERIALIZE_NUMPY)
    headers = None if step is None else {"Trainer-Step": str(step)}
    return Response(data, int(status), headers, "application/json")
