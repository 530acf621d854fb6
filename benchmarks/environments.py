"""The peers' Python environments and the generated data, kept outside the checkout."""

import os
import subprocess
import sys
from pathlib import Path

from benchmarks.processes import CHECKOUT, BenchmarkError

# For each environment, the arguments of each `pip install`. TorchRec asks for FBGEMM's GPU build.
REQUIREMENTS = {
    "torch": [
        "torch==2.13.0 numpy tensordict torchmetrics==1.0.3 tqdm pyre-extensions iopath",
        "--no-deps torchrec==1.8.0 fbgemm-gpu-cpu==1.8.0",
    ],
    "estimator": ["tensorflow-cpu==2.15.1"],
}


def default_home() -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("TRAINER_BENCHMARKS_HOME") or cache / "trainer-benchmarks")


def set_up(home: Path) -> None:
    """Makes whatever is missing under `home`. Estimator's TensorFlow needs Python 3.11."""
    for name, installs in REQUIREMENTS.items():
        _call(sys.executable, "-m", "venv", str(home / name))
        for arguments in installs:
            print(f"Installing {arguments} in {home / name}", flush=True)
            _call(python(home, name), "-m", "pip", "install", "--quiet", *arguments.split())
    clicks_dir(home)


def python(home: Path, environment: str | None) -> str:
    """The interpreter of an environment. None is the one that has the trainer."""
    if environment is None:
        return sys.executable
    path = home / environment / "bin" / "python"
    if not path.exists():
        raise BenchmarkError(f"{path} is missing. Run `python -m benchmarks setup --home={home}`.")
    return str(path)


def clicks_dir(home: Path) -> Path:
    """The folder of the embedding workload's files, which are written on first use."""
    folder = home / "clicks"
    if not (folder / "train.npz").exists():
        print(f"Writing the embedding workload's rows to {folder}", flush=True)
        _call(sys.executable, "-m", "benchmarks.click_files", str(folder))
    return folder


def _call(*command: str) -> None:
    if code := subprocess.run(command, cwd=CHECKOUT, timeout=3600).returncode:
        raise BenchmarkError(f"`{' '.join(command)}` exited with {code}.")
