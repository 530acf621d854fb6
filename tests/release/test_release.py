"""A release's wheel is whole."""

import os
import subprocess
import sys
import zipfile

import pytest

from tests.support import harness


@pytest.mark.slow
def test_the_wheel_trains_from_an_empty_folder(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=harness.ROOT, check=True, timeout=120)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    (empty := tmp_path / "empty").mkdir()
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    command = [sys.executable, "-m", "trainer", "--job=worker", "--task=0"]
    done = subprocess.run(command, cwd=empty, env=environment, capture_output=True, timeout=240)
    assert done.returncode == 0 and done.stderr.startswith(b"Training:"), done.stderr
    assert harness.read_json(empty / "runs/digits/result.json")["metrics"]["accuracy"] >= 0.95
    shipped = [
        sorted(os.listdir(root / "configs")) for root in (tmp_path / "site/trainer", harness.ROOT)
    ]
    assert shipped[0] == shipped[1]
    assert (tmp_path / "site/trainer/py.typed").exists()
