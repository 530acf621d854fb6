import gc
import importlib
import logging
import os

import pytest

from tests.support import harness
from trainer.base.quiet import import_tensorflow

import_tensorflow()
importlib.import_module("tests.support.settled_files")
# For the fork server and other child interpreters.
os.environ["PYTHONPATH"] = os.pathsep.join([str(harness.ROOT), os.environ.get("PYTHONPATH", "")])
# Without keys, an S3 client would ask a cloud's metadata address for some.
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
# A test that opens a bucket by mistake must not reach Amazon.
os.environ["AWS_ENDPOINT_URL"] = "http://127.0.0.1:9"

pytest_plugins = ["pytester", "tests.support.skips", "tests.support.minio"]


def pytest_runtest_setup():
    """Every job collects garbage several times. This spares it searching what was there before."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def fixtures_cache(tmp_path_factory):
    """Keeps the jobs that tests share out of the user's own cache."""
    os.environ["TRAINER_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def own_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("TRAINER_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture
def shell(tmp_path):
    with harness.Shell(tmp_path) as opened:
        yield opened


@pytest.fixture
def messages(caplog, monkeypatch):
    """The trainer's log, which does not reach the root logger."""
    logger = logging.getLogger("trainer")
    monkeypatch.setattr(logger, "propagate", False)
    logger.addHandler(caplog.handler)
    with caplog.at_level(logging.INFO, "trainer"):
        yield caplog
    logger.removeHandler(caplog.handler)
