"""TensorFlow reads its storage variables as it is imported, so they must be set by then."""

import json
import os
import subprocess
import sys

import pytest
import tensorflow as tf

from trainer import storage

STOP_AT_THE_IMPORT = """
import json, os, sys

def stop(event, arguments):
    if event == "import" and arguments[0] == "tensorflow":
        print(json.dumps(dict(os.environ)), file=sys.__stdout__, flush=True)
        os._exit(0)

sys.addaudithook(stop)
"""
COMMAND = "from trainer import cli; cli.main({})"


def variables_at_the_import(program):
    unset = ("GCS_", "GRPC_")
    clean = {name: value for name, value in os.environ.items() if not name.startswith(unset)}
    command = [sys.executable, "-c", STOP_AT_THE_IMPORT + program]
    return json.loads(subprocess.check_output(command, env=clean, timeout=60))


@pytest.mark.parametrize("arguments", [[], ["--train_dir=file:///nowhere"]])
def test_a_command_has_all_its_defaults_whatever_first_needs_tensorflow(arguments):
    found = variables_at_the_import(COMMAND.format(arguments))
    assert (found["GCS_STAT_CACHE_MAX_AGE"], found["GCS_READ_CACHE_BLOCK_SIZE_MB"]) == ("0", "4")
    assert "GRPC_EXPERIMENTS" in found


def test_a_program_that_imports_the_trainer_first_has_them_too():
    assert variables_at_the_import("import trainer, tensorflow")["GCS_STAT_CACHE_MAX_AGE"] == "0"


def test_without_them_a_cached_length_still_cuts_no_file_short(tmp_path, monkeypatch):
    data = os.urandom(3 << 20)
    (tmp_path / "grown").write_bytes(data)
    monkeypatch.setattr(tf.io.gfile.GFile, "size", lambda file: 10)
    assert storage.read_bytes(f"file://{tmp_path}/grown") == data
    assert storage.read_bytes(f"file://{tmp_path}/grown", 5) == data[5:]
