"""The full campaign: `python -m tests.campaign`. Partitions need root."""

import argparse
import collections
import contextlib
import itertools
import shutil
import statistics
import sys
import tempfile
import time
import traceback
from pathlib import Path

from tests.campaign.arrivals import ArrivalsTrial
from tests.campaign.operations import OperationsTrial
from tests.campaign.sites import Hosts, Launched, keep_in_distant_bucket
from tests.campaign.trial import HARDSHIPS, Shape, Trial
from tests.campaign.updates import UpdatesTrial
from tests.support import harness, minio, netns

RECOVERY_LIMIT_SECS, S3_RECOVERY_LIMIT_SECS = 10, 30
# The others read or change the run as a folder.
S3_HARDSHIPS = ("none", "frequent", "arrivals", "large")
TRIALS = {"arrivals": ArrivalsTrial, "operations": OperationsTrial, "updates": UpdatesTrial}
SHAPES = [
    Shape("async", 2, 1),
    Shape("sync", 3, 2),
    Shape("allreduce", 3),
    Shape("async", 3, 2, evaluator=True, weighted=True, in_flight=2),
    Shape(None),
    Shape("sync", 2, 1, evaluator=True, weighted=True),
    Shape("allreduce", 2, evaluator=True),
    Shape("hybrid", 3, 2, weighted=True),
    Shape("hybrid", 2, 1, evaluator=True),
]


def plans(hardships, is_on_s3):
    """Every shape at each site, under each loop and with each hardship, for ever."""
    if reason := "the store is on loopback" if is_on_s3 else netns.available():
        print(f"No partitions, because {reason}.")
    for turn in itertools.count():
        for index, shape in enumerate(SHAPES):
            on_hosts = turn % 2 and not reason
            loop = ("monitored", "supervisor")[(turn // 2 + turn + index) % 2]
            hardship = hardships[(turn + index) % len(hardships)]
            site = Hosts if on_hosts and hardship != "operations" else Launched
            yield shape, site, loop, hardship


def summary(faults, repeats):
    for field in ("kind", "moment", "task"):
        counts = collections.Counter(getattr(fault, field) for fault in faults)
        print(f"By {field}: " + ", ".join(f"{name} {n}" for name, n in sorted(counts.items())))
    print(f"Rows repeated in async: {repeats}")
    times = [fault.recovery_secs for fault in faults if fault.recovery_secs] or [0]
    print(
        f"Seconds from a kill to training, of {len(times)}: median "
        f"{statistics.median(times):.1f}, longest {max(times):.1f}"
    )
    return max(times)


def main():
    parser = argparse.ArgumentParser("python -m tests.campaign", description=__doc__)
    parser.add_argument("--faults", type=int, default=300, help="inject at least this many")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--first", type=int, default=0, help="the number of the first job to run")
    parser.add_argument("--only", choices=HARDSHIPS, help="give every job this hardship")
    parser.add_argument("--s3", action="store_true", help="keep the runs in MinIO, far away")
    options = parser.parse_args()
    with contextlib.ExitStack() as stack:
        store = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        run(options, options.s3 and stack.enter_context(minio.running(store)))


def run(options, minio_port):
    hardships = [options.only] if options.only else S3_HARDSHIPS if options.s3 else HARDSHIPS
    folder = Path(tempfile.mkdtemp(prefix="campaign-"))
    faults, repeats, failed, unbroken = [], 0, 0, {}
    for number, (shape, site, loop, hardship) in itertools.islice(
        enumerate(plans(hardships, options.s3)), options.first, None
    ):
        if len(faults) >= options.faults:
            break
        kind = TRIALS.get(hardship, Trial)
        key = (shape, kind, hardship == "large")
        if shape.mode != "async" and key not in unbroken:
            unbroken[key] = kind.unbroken_weights(folder / f"unbroken-{number}", shape, hardship)
        began = time.monotonic()
        with contextlib.ExitStack() as stack:
            bucket = options.s3 and stack.enter_context(minio.new_bucket(minio_port))
            shell = stack.enter_context(harness.Shell(folder / str(number)))
            if bucket:
                keep_in_distant_bucket(shell, bucket, number)
            trial = kind(shell, shape, site, loop, f"{options.seed}/{number}", hardship)
            try:
                trial.run(8)
                repeats += trial.check(unbroken.get(key))
                verdict = "passed"
                if trial.at_stake:
                    verdict += f", with at most {trial.at_stake:.1f} s unsaved"
            except AssertionError:
                (shell.folder / "failure.txt").write_text(
                    f"{trial.faults}\n{traceback.format_exc()}"
                )
                failed, verdict = failed + 1, f"FAILED, see {shell.folder}"
        faults += trial.faults
        took = f"{len(trial.faults)} faults in {time.monotonic() - began:.0f} s"
        if timed := [f"{f.task} {f.recovery_secs:.1f} s" for f in trial.faults if f.recovery_secs]:
            took += f" (training again after {', '.join(timed)})"
        job = f"{shape}, {site.__name__}, {loop}, hardship {hardship}"
        print(f"Job {number}: {job}, {took}: {verdict}", flush=True)
        if verdict.startswith("passed"):
            shutil.rmtree(shell.folder)
    print(f"{len(faults)} faults; {failed} jobs failed.")
    limit = S3_RECOVERY_LIMIT_SECS if options.s3 else RECOVERY_LIMIT_SECS
    if summary(faults, repeats) > limit or failed:
        sys.exit(1)
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
