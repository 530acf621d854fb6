"""Serves a run's newest model over REST and gRPC, and follows its exports and updates."""

import functools
import importlib.util
import re

from absl import flags as absl_flags

from trainer.base.quiet import quiet_tensorflow
from trainer.cli import answering, flags, startup
from trainer.errors import ConfigError
from trainer.run.directory import RunDir

SHARED = (flags.TRAIN_DIR, flags.NAME, flags.ITEMS, *flags.GIN)
HOST = absl_flags.DEFINE_string("host", "127.0.0.1", "The address to listen on. 0.0.0.0 is all.")
PORT = absl_flags.DEFINE_integer("port", 8501, "The port for REST. 0 is any free one.", 0, 65535)
GRPC_PORT = absl_flags.DEFINE_integer("grpc_port", 8500, "The port for gRPC.", 0, 65535)
_EXTRA = (
    "faiss",
    "grpc",
    "orjson",
    "prometheus_client",
    "starlette",
    "tensorflow_serving",
    "uvicorn",
)


def run() -> None:
    name = "model" if flags.NAME.value is None else flags.NAME.value
    if not re.fullmatch(r"[\w.-]+", name, re.ASCII):
        raise ConfigError(
            f"--name is {name!r}. It goes into URLs, so use letters, digits and _ . -."
        )
    if not HOST.value:
        raise ConfigError("--host is empty. Give 127.0.0.1 for this machine alone, or 0.0.0.0.")
    if not all(map(importlib.util.find_spec, _EXTRA)):
        raise ConfigError(
            "serve needs the extra of that name. In the trainer's checkout, run "
            "`pip install '.[serve]'`."
        )
    run_dir, find_items = RunDir(flags.train_dir()), None
    if flags.ITEMS.value is not None:
        find_items = functools.partial(flags.data_files, "items", flags.ITEMS.value)
        find_items()
    devices = startup.devices_for_run(run_dir)
    answering.given_options(has_table=bool(find_items))
    from trainer.server import limits
    from trainer.server.running import serve
    from trainer.server.service import Service
    from trainer.serving.predict.signature import claim_devices

    config = claim_devices(devices)
    config.operation_timeout_in_ms = int(1000 * limits.PATIENCE_SECS)
    read_as = functools.partial(answering.with_reading_options, run_dir=run_dir)
    with quiet_tensorflow():
        service = Service(name, run_dir, config, find_items, read_as)
        serve(service, run_dir, HOST.value, PORT.value, GRPC_PORT.value)
