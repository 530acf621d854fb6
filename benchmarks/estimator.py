"""One Estimator program on TensorFlow 2.15 and on the trainer: `python -m benchmarks.estimator`."""

import argparse
import itertools
import json
import shlex
import statistics
import sys
import tempfile
from pathlib import Path

from benchmarks import environments, processes
from benchmarks.order import Order

PROGRAM = str(processes.CHECKOUT / "benchmarks" / "peers" / "estimator_program.py")
CLUSTER = {"ps": ["127.0.0.1:23000"], "chief": ["127.0.0.1:23001"], "worker": ["127.0.0.1:23002"]}


def on_cluster(command: list[str]) -> list[str]:
    """Runs each task in the background, and ends with the chief."""

    def task(job: str) -> str:
        config = json.dumps({"cluster": CLUSTER, "task": {"type": job, "index": 0}})
        return shlex.join(["env", f"TF_CONFIG={config}", *command])

    # Estimator's worker sleeps for 30 s if the chief has made no variables yet.
    return ["sh", "-c", f"{task('ps')} & (sleep 10; {task('worker')}) & exec {task('chief')}"]


def measure(runner: list[str], model: str, is_cluster: bool, home: Path, seconds: float) -> float:
    with tempfile.TemporaryDirectory() as scratch:
        (folder := Path(scratch, "run")).mkdir()
        order = Order(
            fashion_dir="",
            clicks_dir=str(environments.clicks_dir(home)),
            seconds=seconds,
            folder=str(folder),
            settings={"model": model},
        )
        command = [*runner, PROGRAM, order.to_argument()]
        command = on_cluster(command) if is_cluster else command
        processes.run(command, folder, {"PYTHONPATH": str(processes.CHECKOUT)})
        return json.loads((folder / "result.json").read_text())["examples_per_second"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--home", type=Path, default=environments.default_home())
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=12)
    parser.add_argument("--models", nargs="+", default=["canned", "small", "hooked"])
    parser.add_argument("--tasks", nargs="+", default=["process", "cluster"])
    flags = parser.parse_args()
    runners = [[environments.python(flags.home, "estimator")]]
    runners.append([sys.executable, "-m", "trainer", "estimator"])
    print("| Model | Tasks | TensorFlow 2.15 | The trainer | Ratio |\n|---|---|---|---|---|")
    for model, tasks in itertools.product(flags.models, flags.tasks):
        rounds = [
            [
                measure(each, model, tasks == "cluster", flags.home, flags.seconds)
                for each in runners
            ]
            for _ in range(flags.rounds)
        ]
        theirs, ours = map(statistics.median, zip(*rounds, strict=True))
        ratios = [own / other for other, own in rounds]
        ratio = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        print(f"| {model} | {tasks} | {theirs:,.0f} | {ours:,.0f} | {ratio} |", flush=True)


if __name__ == "__main__":
    main()
