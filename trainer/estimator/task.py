"""This process as one task of a program: the trainer's side of each call that the program makes.

Every task runs the whole program. The master decides what each call of `train` has left to do, and
the others learn that from the model_dir's journal.
"""

import collections
import contextlib
import dataclasses
import functools
import json
import logging
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeVar, cast

import filelock
import tensorflow as tf

from trainer import storage
from trainer.base.hashing import stable_seed
from trainer.cluster.discovery import discover
from trainer.cluster.restarts import ARRIVALS_VARIABLE, LAUNCH_ID_VARIABLE
from trainer.cluster.topology import EVALUATOR, Topology
from trainer.errors import ConfigError, Diverged, TrainerError
from trainer.estimator import start
from trainer.estimator.following import Following
from trainer.estimator.job import run_job
from trainer.estimator.journal import Call, Journal, decoded, encoded
from trainer.estimator.private import Behavior, Estimator
from trainer.estimator.refusal import here, refusal
from trainer.estimator.start import Start
from trainer.estimator.training import Request, Training
from trainer.pipeline.plan import ENDLESS
from trainer.run.directory import RunDir
from trainer.run.failure import Failure
from trainer.run.progress import log_to_stderr

T = TypeVar("T")
_log = logging.getLogger(__name__)
_ARRIVAL_SECS = 6 * 3600.0


class Exit(SystemExit):
    """Ends the program with one of the trainer's exit codes, past its own `except Exception`."""

    def __init__(self, exit_code: int) -> None:
        super().__init__(exit_code)
        self.exit_code = exit_code


class Task:
    """`settings` are keywords for Trainer, and `train_dir` is the default model_dir.

    A cluster that TF_CONFIG gives with a chief is the program's own, and each task behaves as under
    Estimator. Any other `is_made` for a program that may know nothing of clusters. Its master
    evaluates unless the cluster `has_evaluator`, and does alone whatever follows the last `train`.
    """

    def __init__(
        self,
        topology: Topology,
        settings: Mapping[str, object],
        train_dir: str | None,
        command: Sequence[str],
        *,
        has_evaluator: bool,
    ) -> None:
        log_to_stderr()
        self.topology, self._settings, self._train_dir = topology, settings, train_dir
        self.has_evaluator = has_evaluator or EVALUATOR in topology.addresses
        given = json.loads(os.environ.get("TF_CONFIG", "").strip() or "{}")
        is_own = not {"chief", "master"}.isdisjoint(given.get("cluster") or ())
        self.is_made = bool(topology.addresses) and not is_own
        if self.is_made:
            os.environ["TF_CONFIG"] = json.dumps(_tf_config(topology))
        self.is_in_job = False
        self._command, self._launch = list(command), os.environ.get(LAUNCH_ID_VARIABLE, "")
        self._began = time.time()
        self._journals: dict[str, Journal] = {}
        self._calls = self._default_dirs = 0
        self._counts: collections.Counter[str] = collections.Counter()
        self._results: dict[Journal, dict[str, object]] = collections.defaultdict(dict)
        self._is_interrupted = self._is_computing = False
        self._looked_at: set[str] = set()
        # Under a launcher, tasks take turns until their first call. Each may write the same files.
        arrivals = os.environ.get(ARRIVALS_VARIABLE)
        self._turn = filelock.FileLock(f"{arrivals}.lock") if arrivals else None
        if self._turn:
            self._turn.acquire(_ARRIVAL_SECS)

    @classmethod
    def from_environment(cls) -> "Task":
        hosts = dict.fromkeys(("job", "task", "master_host", "worker_hosts", "ps_hosts"))
        with ending_on_error():
            topology = Topology(*discover(**hosts, environ=os.environ))
        return cls(topology, {}, None, sys.argv, has_evaluator=False)

    @property
    def is_clustered(self) -> bool:
        return self.topology.is_distributed or self.has_evaluator or self.topology.task == EVALUATOR

    def model_dir(self, given: str | None) -> str | None:
        """The folder for a new Estimator. With None, it makes a temporary one."""
        root = self._train_dir
        if given is not None:
            path = RunDir(given).path
            if root and not f"{path}/".startswith(f"{RunDir(root).path}/"):
                raise ConfigError(
                    f"{here()}: the model_dir is {given}, which is outside --train_dir, {root}. "
                    "Make them the same."
                )
            return given
        arrivals = os.environ.get(ARRIVALS_VARIABLE)
        if arrivals and not root:
            # The launcher's own folder has a name that no other has, and goes when it ends.
            name = os.path.basename(os.path.dirname(arrivals))
            root = os.path.join(tempfile.gettempdir(), f"{name}-model")
        if not root and self.is_clustered:
            raise refusal(
                here(), "a cluster with no model_dir", "Give one that all the tasks can reach."
            )
        self._default_dirs += 1
        return root if not root or self._default_dirs == 1 else f"{root}/{self._default_dirs}"

    def train(self, request: Request, evaluate: Callable[[Following], None] | None = None) -> bool:
        """Plays this task's part in a call. Returns whether an earlier process had finished it.

        An evaluator is given to `evaluate`.
        """
        index, self._calls = self._calls, self._calls + 1
        self._is_interrupted = self.is_in_job = True
        try:
            with ending_on_error(), Behavior().in_force():
                journal = self._arrive(request.estimator)
                if self.topology.is_master:
                    was_done = self._lead(request, index, journal)
                else:
                    was_done = self._follow(request, index, journal, evaluate)
        finally:
            self.is_in_job = False
        self._is_interrupted = False
        return was_done

    def note_look(self, folder: str) -> None:
        """Is told when anything asks for a folder's newest checkpoint."""
        if not (self._calls or self._is_computing):
            self._looked_at.add(RunDir(folder).path)

    def remembered(self, estimator: Estimator, what: str, compute: Callable[[], T]) -> T:
        """A result of the weights as they are now, or were when a restarted program came here."""
        if self.is_in_job:
            return compute()
        journal, stem = self._journal(estimator), f"{self._calls} {what}"
        self._counts[stem] += 1
        key = f"{stem} {self._counts[stem]}"
        entries = journal.entries if self.topology.is_master else journal.read()
        if self._is_behind(journal) and key in entries.results:
            return cast(T, decoded(entries.results[key]))
        self._is_computing = True
        try:
            result = compute()
        finally:
            self._is_computing = False
        self._results[journal][key] = encoded(result)
        return result

    def checkpoint_then(self, estimator: Estimator) -> str | None:
        """The checkpoint that was newest when a restarted program first came here, if any."""
        journal = self._journal(estimator)
        entries = journal.entries if self.topology.is_master else journal.read()
        done = [call.end for index, call in entries.calls.items() if index < self._calls]
        if self.is_in_job or not (done and done[-1] and self._is_behind(journal)):
            return None
        prefix = journal.run_dir.join(f"model.ckpt-{done[-1]}")
        if storage.exists(f"{prefix}.index"):
            return prefix
        _log.warning("%s: %s is no longer kept, so this uses later weights.", here(), prefix)
        return None

    def _is_behind(self, journal: Journal) -> bool:
        entries = journal.entries if self.topology.is_master else journal.read()
        return entries.is_open and entries.begun > self._calls

    def _journal(self, estimator: Estimator) -> Journal:
        run_dir = RunDir(estimator.model_dir)
        if run_dir.path not in self._journals:
            storage.check_scheme(run_dir.path)
            if storage.is_on_s3(run_dir.path):
                raise refusal(
                    here(),
                    "a model_dir on S3, which Estimator's own code cannot read",
                    "Give a shared folder, or move the program to a trainer.Model.",
                )
            journal = self._journals[run_dir.path] = Journal(run_dir)
            if not journal.entries.is_continued_by(self._command, self._launch):
                journal.entries = journal.entries.anew(self._command, self._launch)
        journal = self._journals[run_dir.path]
        if journal.entries.serial and not storage.exists(run_dir.join("state")):
            # The program has deleted the folder, to begin again.
            del self._journals[run_dir.path]
            return self._journal(estimator)
        return journal

    def _arrive(self, estimator: Estimator) -> Journal:
        """Under a launcher, waits for every task: a program may first delete its model_dir."""
        arrivals, path = os.environ.get(ARRIVALS_VARIABLE), RunDir(estimator.model_dir).path
        if arrivals and self._turn:
            self._turn.release()
            storage.write_bytes(os.path.join(arrivals, str(self.topology.task)), os.fsencode(path))
            names = [name for name in storage.listdir(arrivals) if not name.startswith(".")]
            deadline = time.monotonic() + _ARRIVAL_SECS
            while not all(storage.read_bytes(os.path.join(arrivals, name)) for name in names):
                if time.monotonic() > deadline:
                    raise ConfigError("Some tasks never came to `train`. Have every task call it.")
                time.sleep(0.05)
            if not self.topology.is_master and storage.is_local(path):
                _log_into(os.path.join(path, "logs", f"{self.topology.task}.log"))
        return self._journal(estimator)

    def _lead(self, request: Request, index: int, journal: Journal) -> bool:
        if journal.run_dir.path in self._looked_at:
            self._let_it_resume(journal)
        asked, entries = (request.steps, request.max_steps), journal.entries
        call = entries.call(index, asked)
        if call and call.end is not None:
            _log.info(
                "%s: this call had reached step %s before the restart.", here(), f"{call.end:,}"
            )
            return True
        with self._telling_others(journal.run_dir):
            start.check_is_programs(journal.run_dir)
            found = Start.find(journal.run_dir)
            start.check_spares_all(journal.run_dir, found)
            if not call:
                goal = found.step + request.steps if request.steps else request.max_steps or ENDLESS
                if found.has_reached(goal):
                    _log.info("%s has reached max_steps already.", journal.run_dir.path)
                    return False
                call = Call(asked=asked, serial=entries.serial + 1, start=found.step, goal=goal)
            record = functools.partial(self._record, journal, index, call)
            training = self._training(request, call, journal, record)
        run_job(
            self.topology, self._settings, request, call, journal.run_dir, training, lambda: False
        )
        ended = dataclasses.replace(call, end=training.finish())
        journal.write(calls={**journal.entries.calls, index: ended})
        return False

    def _let_it_resume(self, journal: Journal) -> None:
        """A program that looks where its training stands may leave out by itself what is done."""
        self._looked_at.remove(journal.run_dir.path)
        calls = journal.entries.calls.values()
        if not any(call.end is not None and call.asked[0] for call in calls):
            return
        if self.is_clustered:
            with self._telling_others(journal.run_dir):
                raise refusal(
                    here(),
                    "a restart of a cluster whose program reads its checkpoint and then calls "
                    "train(steps=...) in a loop",
                    "Give each call max_steps instead.",
                )
        journal.entries = journal.entries.anew(self._command, self._launch)

    def _record(self, own: Journal, index: int, call: Call) -> None:
        """Opens the journals. Any call that an earlier process had made from here on is void."""
        for journal in self._journals.values():
            entries = journal.entries
            calls = {number: each for number, each in entries.calls.items() if number < index}
            if journal is own:
                journal.entries = dataclasses.replace(
                    entries, serial=max(entries.serial, call.serial)
                )
                calls[index] = call
            if calls:
                results = {**entries.results, **self._results.pop(journal, {})}
                journal.write(is_open=True, begun=index + 1, calls=calls, results=results)

    def _follow(
        self,
        request: Request,
        index: int,
        journal: Journal,
        evaluate: Callable[[Following], None] | None,
    ) -> bool:
        task = self.topology.task
        following = Following(journal, index, request, self.topology, self._settings, self._began)
        holds = self.is_made or task.type == "ps" or (task == EVALUATOR and not evaluate)
        while True:
            call = following.await_call()
            if task == EVALUATOR and evaluate:
                evaluate(following)
            elif call and task != EVALUATOR:
                training = None
                if task.type != "ps":
                    with self._telling_others(journal.run_dir):
                        training = self._training(request, call, journal, lambda: None)
                is_over = functools.partial(following.is_over, call)
                run_job(
                    self.topology, self._settings, request, call, journal.run_dir, training, is_over
                )
                if training:
                    training.finish()
            outcome = following.await_next() if holds else following.outcome()
            if outcome is Following.ENDED:
                raise Exit(0) if holds and self.is_made else SystemExit(0)
            if outcome is not Following.REPLACED:
                return False

    def _training(
        self, request: Request, call: Call, journal: Journal, on_prepare: Callable[[], None]
    ) -> Training:
        # Each of a program's models begins from other values.
        number = list(self._journals.values()).index(journal)
        seed = stable_seed(cast(int, self._settings.get("seed", 0)), f"estimator {number}")
        return Training(request, call, self.topology, journal, seed, on_prepare)

    @contextlib.contextmanager
    def _telling_others(self, run_dir: RunDir) -> Iterator[None]:
        """Ends the other tasks too, if the program is refused before this one has joined them."""
        try:
            yield
        except Exception as error:
            self._tell_others(run_dir, error)
            raise

    def _tell_others(self, run_dir: RunDir, error: BaseException) -> None:
        if self.is_clustered:
            failure = Failure(
                cluster=self.topology.identity,
                launch=self._launch,
                task=str(self.topology.task),
                code=getattr(error, "exit_code", 1),
                message=str(error) if isinstance(error, TrainerError) else repr(error),
                time=time.time(),
            )
            with contextlib.suppress(OSError, TrainerError):
                failure.write(run_dir)

    def abort(self, error: BaseException) -> None:
        """Ends the other tasks. The next run of the program goes on from the same call."""
        is_failure = isinstance(error, Exception | SystemExit)
        if self.topology.is_master and is_failure and not self._is_interrupted:
            for journal in self._journals.values():
                self._tell_others(journal.run_dir, error)

    def close(self) -> None:
        """Marks the program as ended, so that the next run of it begins anew."""
        if not self.topology.is_master or self._is_interrupted:
            return
        for journal in self._journals.values():
            with contextlib.suppress(OSError, TrainerError):
                is_anothers = journal.read().is_open and not journal.entries.is_open
                is_awaited = self.is_clustered and self._calls and not is_anothers
                if (journal.entries.is_open or is_awaited) and storage.exists(journal.run_dir.path):
                    journal.write(is_open=False)


@contextlib.contextmanager
def ending_on_error() -> Iterator[None]:
    """Ends the program on one of the trainer's errors, as the command line would."""
    try:
        yield
    except Diverged as error:
        _log.error("%s", str(error).partition(" If a file")[0])
        raise tf.compat.v1.train.NanLossDuringTrainingError from None
    except TrainerError as error:
        print(error if error.exit_code in (130, 143) else f"Error: {error}", file=sys.stderr)
        raise Exit(error.exit_code) from None


def _tf_config(topology: Topology) -> dict[str, object]:
    """A cluster as Estimator knows it, in which the first worker is the chief."""
    chief, *workers = topology.workers
    jobs = {"chief": [chief], "worker": workers, "ps": topology.ps}
    cluster = {job: [topology.addresses[task] for task in own] for job, own in jobs.items() if own}
    places = (job for job, own in jobs.items() if topology.task in own)
    job = next(places, "evaluator")
    index = jobs[job].index(topology.task) if job in jobs else 0
    return {"cluster": cluster, "task": {"type": job, "index": index}}


def _log_into(path: str) -> None:
    storage.makedirs(os.path.dirname(path))
    with open(path, "ab") as log:
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
            os.dup2(log.fileno(), stream.fileno())
