"""A SavedModel behind a plain ASGI application: `python -m ... EXPORT PORT`."""

import sys

import tensorflow as tf
import uvicorn
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route


def main(export: str, port: str) -> None:
    model = tf.saved_model.load(export)
    signature = model.signatures["serving_default"]

    # On the event loop, which is quicker here than a pool of threads.
    async def predict(request: Request) -> Response:
        rows = (await request.json())["instances"]
        outputs = signature(**{name: tf.constant([row[name] for row in rows]) for name in rows[0]})
        columns = {name: values.numpy().tolist() for name, values in outputs.items()}
        found = [
            dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)
        ]
        return JSONResponse({"predictions": found})

    routes = [
        Route("/v1/models/model:predict", predict, methods=["POST"]),
        Route("/readyz", lambda request: Response()),
    ]
    uvicorn.run(Starlette(routes=routes), port=int(port), access_log=False, log_level="error")


if __name__ == "__main__":
    main(*sys.argv[1:])
