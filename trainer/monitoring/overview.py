"""One look at a run from outside: its state, its progress and each task's health."""

import dataclasses
import math
from collections.abc import Sequence

from trainer import storage
from trainer.coordination.heartbeat import Beat, TaskState, period_secs, read_beats
from trainer.run.directory import RunDir, StateFolder
from trainer.run.failure import Failure
from trainer.run.progress import Progress
from trainer.sources.growing import Json

STATES = ("running", "waiting", "finished", "stopped", "failed")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Overview:
    """`state` is one of STATES. The `cause` says what it waits for, or why it has failed."""

    state: str
    cause: str
    progress: Progress | None
    saved_step: int
    restarts: int
    tasks: Sequence[Beat]  # of the newest job, the master first
    alive: set[str]

    @classmethod
    def of(cls, run_dir: RunDir) -> "Overview":
        """It takes a moment: with no common clock, only a heartbeat that changes shows life."""
        earlier = {beat.task: beat for beat in read_beats(run_dir)}
        for _ in storage.pauses(3 * period_secs(run_dir)):
            every = read_beats(run_dir)
            tasks = _of_newest_job(run_dir, every)
            open_beats = [beat for beat in tasks if beat.code is None and not beat.is_dead_here]
            alive = [beat for beat in open_beats if beat != earlier.get(beat.task)]
            if alive == open_beats:
                break
        state, cause = _state(run_dir, alive)
        return cls(
            state=state,
            cause=cause,
            progress=Progress.read(run_dir),
            saved_step=run_dir.saved_step(),
            restarts=sum(beat.restarts for beat in every),
            tasks=sorted(tasks, key=lambda beat: (not beat.is_master, len(beat.task), beat.task)),
            alive={beat.task for beat in alive},
        )

    def numbers(self) -> dict[str, float | None]:
        """The facts that are one number each. A job that is not training has no speed."""
        progress = self.progress or Progress()
        is_training = self.state == "running" and progress.steps_per_second
        return {
            "step": progress.step,
            "saved_step": self.saved_step,
            "examples": progress.examples,
            "examples_per_second": progress.examples_per_second if is_training else 0.0,
            "loss": progress.loss
            if progress.loss is None or math.isfinite(progress.loss)
            else None,
            "unsaved_seconds": progress.unsaved_secs,
            "restarts": self.restarts,
            "steps_redone": progress.steps_redone,
            "goodput": progress.goodput,
            "data_lag_seconds": progress.lag_secs,
            "data_lag_rows": progress.lag_rows,
            "data_lag_parts": progress.lag_parts,
            "parts_rejected": progress.parts_rejected,
            "export_held": progress.export_held,
        }

    def to_json(self) -> dict[str, Json]:
        tasks = [
            {
                "task": beat.task,
                "is_master": beat.is_master,
                "alive": beat.task in self.alive,
                "state": beat.state,
                "step": beat.step,
                "restarts": beat.restarts,
                "pid": beat.pid,
                "exit_code": beat.code,
            }
            for beat in self.tasks
        ]
        tables = self.progress.tables if self.progress else {}
        return {
            "state": self.state,
            "cause": self.cause,
            **self.numbers(),
            "tables": tables,
            "tasks": tasks,
        }


def _of_newest_job(run_dir: RunDir, beats: Sequence[Beat]) -> list[Beat]:
    def written(beat: Beat) -> float:
        found = storage.status(run_dir.entry(StateFolder.TASKS, beat.task).path)
        return found.modified if found else 0.0

    if len({beat.cluster for beat in beats}) < 2:
        return list(beats)
    newest = max(beats, key=lambda beat: (beat.is_master, written(beat)))
    return [b for b in beats if b.cluster == newest.cluster or b.task.startswith("evaluator")]


def _state(run_dir: RunDir, alive: Sequence[Beat]) -> tuple[str, str]:
    if run_dir.final_result():
        return "finished", ""
    for master in (beat for beat in alive if beat.is_master and beat.state == TaskState.IDLE):
        return "waiting", master.awaits
    if alive:
        return "running", ""
    failure = Failure.read(run_dir)
    return ("failed", f"{failure.task}: {failure.message}") if failure else ("stopped", "")
