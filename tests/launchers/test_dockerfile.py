"""Replays the Dockerfile with no engine: its own COPY, RUN, ENV and ENTRYPOINT lines, in order.

The base image is this machine's Python, and the image's absolute paths move under a temporary
folder. To spare a download of TensorFlow, the declared dependencies, and nothing else, are linked
into the new environment from this one. Set TRAINER_TEST_FULL_INSTALL=1 to have pip fetch them.
"""

import importlib.metadata
import json
import os
import re
import shlex
import shutil
import signal
import string
import subprocess
import sys
import tomllib
from pathlib import Path

import psutil
import pytest
from packaging.requirements import Requirement

from tests.support import launching, netns
from tests.support.harness import wait_until
from tests.support.launching import ROOT
from trainer.launchers import deployment

FULL_INSTALL = bool(os.environ.get("TRAINER_TEST_FULL_INSTALL"))
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
EXTRAS = PROJECT["project"]["optional-dependencies"]
REQUIREMENTS = PROJECT["project"]["dependencies"] + [
    each for name in ("delta", "estimator", "kafka", "serve") for each in EXTRAS[name]
]
IMAGE_PATHS = re.compile(r"(?<![\w.])/(?=(opt/trainer|src|work|volume|tmp)\b)")


def instructions():
    text = re.sub(r"(?m)^#.*\n", "", (ROOT / "Dockerfile").read_text()).replace("\\\n", "")
    return [line.split(None, 1) for line in text.splitlines() if line.strip()]


def make_context(folder):
    """What .dockerignore lets through. It is a list of exceptions to `*`."""
    rules = [r for r in (ROOT / ".dockerignore").read_text().splitlines() if not r.startswith("#")]
    assert rules[0] == "*"
    dropped = [rule.removeprefix("**/") for rule in rules[1:] if not rule.startswith("!")]
    folder.mkdir()
    for name in (rule[1:] for rule in rules if rule.startswith("!")):
        copy(ROOT / name, folder / name, ignore=shutil.ignore_patterns(*dropped))
    return folder


def copy(source, target, **options):
    if source.is_dir():
        shutil.copytree(source, target, symlinks=True, **options)
    else:
        shutil.copy(source, target)


def link_installed(requirements, folder):
    """Links these distributions, and those that they need, into a site-packages folder."""
    folder.mkdir(exist_ok=True)
    waiting, seen = [Requirement(text) for text in requirements], set()
    while waiting:
        wanted = waiting.pop()
        installed = importlib.metadata.distribution(wanted.name)
        if installed.name in seen:
            continue
        seen.add(installed.name)
        for top in {file.parts[0] for file in installed.files} - {"..", "__pycache__"}:
            if not (folder / top).exists():
                (folder / top).symlink_to(installed.locate_file(top))
        for needed in map(Requirement, installed.requires or []):
            extras = ["", *wanted.extras]
            if not needed.marker or any(needed.marker.evaluate({"extra": e}) for e in extras):
                waiting.append(needed)


class Image:
    def __init__(self, folder, **build_arguments):
        self.root = folder / "root"
        self._folder, self._build_arguments = folder, build_arguments
        self._context = make_context(folder / "context")
        self._base_path = f"{sys.base_prefix}/bin:{os.defpath}"
        self._arguments, self._stage = {}, None

    def build(self, until=None):
        for word, rest in instructions():
            if until and until in rest:
                break
            getattr(self, f"_{word.lower()}")(IMAGE_PATHS.sub(f"{self.root}/", rest))
        return self

    def _from(self, rest):
        if self._stage:
            self.root.rename(self._folder / self._stage)
        (self.root / "tmp").mkdir(parents=True)
        self._stage = rest.partition(" AS ")[2]
        self.environment, self.workdir, self._arguments = {"PATH": self._base_path}, self.root, {}

    def _arg(self, rest):
        name, _, default = rest.partition("=")
        self._arguments[name] = self._build_arguments.get(name, default)

    def _env(self, rest):
        for name, _, value in (pair.partition("=") for pair in shlex.split(rest)):
            self.environment[name] = string.Template(value).substitute(self.environment)

    def _workdir(self, rest):
        self.workdir = Path(rest)
        assert self.workdir.is_relative_to(self.root)
        self.workdir.mkdir(exist_ok=True)

    def _copy(self, rest):
        *options, source, target = rest.split()
        origin = self._context / source
        if options:
            stage = self._folder / options[0].removeprefix("--from=")
            origin = stage / Path(source).relative_to(self.root)
        assert (self.workdir / target).is_relative_to(self.root)
        copy(origin, self.workdir / target)

    def _run(self, rest):
        if os.geteuid():
            rest = re.sub(r" -[og] \d+", "", rest)
        variables = self._arguments | self.environment
        if "pip install" in rest:
            variables |= self._pip_variables()
        subprocess.run(["sh", "-c", rest], cwd=self.workdir, env=variables, check=True)

    def _pip_variables(self):
        if FULL_INSTALL:
            return {k: v for k, v in os.environ.items() if re.match("PIP_|SSL_|.*_(?i:proxy)", k)}
        (packages,) = self.root.glob("opt/trainer/lib/*/site-packages")
        link_installed(REQUIREMENTS, packages)
        link_installed(PROJECT["build-system"]["requires"], self._folder / "backend")
        # pip reads 0 here as the flag --no-build-isolation.
        offline = {"PIP_NO_INDEX": "1", "PIP_NO_BUILD_ISOLATION": "0"}
        return offline | {"PYTHONPATH": str(self._folder / "backend")}

    def _user(self, rest):
        self.user = rest

    def _entrypoint(self, rest):
        self.entrypoint = json.loads(rest)

    def _cmd(self, rest):
        self.default_arguments = json.loads(rest)

    def run(self, log, *arguments):
        """Given root, it runs as the image's user, and as process 1 of a PID namespace."""
        variables = [f"{name}={value}" for name, value in self.environment.items()]
        command = [
            "env",
            "-i",
            *variables,
            *self.entrypoint,
            *(arguments or self.default_arguments),
        ]
        if netns.available() is None and shutil.which("setpriv"):
            (self.root / "tmp").chmod(0o1777)
            command = ["unshare", "--pid", "--fork", *launching.AS_CONTAINER_USER, *command]
        return launching.running(command, log, cwd=self.workdir)


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    if not FULL_INSTALL:
        pytest.importorskip("hatchling")
    return Image(tmp_path_factory.mktemp("image")).build()


@pytest.mark.slow
def test_the_image_is_what_the_manifests_expect(image):
    assert image.user == f"{deployment.USER_ID}:{deployment.USER_ID}"
    assert image.workdir == image.root / deployment.WORKING_DIR[1:]
    assert image.entrypoint == ["python", "-m", "trainer"]
    assert sorted(path.name for path in image.root.iterdir()) == ["opt", "tmp", "volume", "work"]


@pytest.mark.slow
def test_with_no_arguments_it_runs_the_default_job(image, tmp_path):
    with image.run(tmp_path / "log") as process:
        assert process.wait(240) == 0, (tmp_path / "log").read_text()
    (result,) = image.workdir.glob("runs/*/result.json")
    assert json.loads(result.read_text())["metrics"]["accuracy"] > 0.95


@pytest.mark.slow
def test_sigterm_reaches_the_trainer_which_saves(image, tmp_path):
    endless = ["--gin.Trainer.epochs=1000000", "--gin.Trainer.checkpoint_steps=100"]
    run, log = image.workdir / "stopped", tmp_path / "log"
    with image.run(log, "--train_dir=stopped", *endless) as process:
        wait_until(lambda: list(run.glob("*-[1-9]*.json")), explain=log.read_text)
        first = psutil.Process(process.pid)
        (first.children()[0] if first.name() == "unshare" else first).send_signal(signal.SIGTERM)
        assert process.wait(60) == 143, log.read_text()
    assert "after saving step" in log.read_text().lower()


def test_the_gpu_variant_asks_for_tensorflows_cuda_extra(tmp_path):
    image = Image(tmp_path, GPU="true")
    # Choosing the requirements needs no environment, and making one is slow.
    image._run = lambda rest: "-m venv" in rest or Image._run(image, rest)
    image.build(until="pip install")
    *declared, cuda = (image.workdir / "requirements.txt").read_text().splitlines()
    assert declared == REQUIREMENTS
    (extra,) = Requirement(cuda).extras
    assert extra in importlib.metadata.metadata("tensorflow").get_all("Provides-Extra")
