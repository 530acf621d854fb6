"""Measures the trainer beside its peers, on Linux."""

import argparse
import dataclasses
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from benchmarks import environments, report, runner, scaling
from benchmarks.order import Order
from benchmarks.processes import CHECKOUT, BenchmarkError
from benchmarks.product import Product
from benchmarks.results import Results
from benchmarks.workloads import WORKLOADS, Workload

FASHION_DIR = Path("/usr/share/datasets/fashion-mnist")


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    commands = top.add_subparsers(dest="command", required=True)
    setup, run, tune, scale, show = (
        commands.add_parser(name, help=text, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
        for name, text in [
            ("setup", "install the peers and write the generated data"),
            ("run", "measure the trainer and its peers, interleaved"),
            ("tune", "try each peer's alternative settings"),
            ("scaling", "measure traffic and efficiency on up to 8 workers (needs root)"),
            ("report", "print the tables and draw the chart"),
        ]
    )
    for command in (setup, run, tune, scale):
        text = "folder of the peers and generated data; or set TRAINER_BENCHMARKS_HOME"
        command.add_argument("--home", type=Path, default=environments.default_home(), help=text)
    for command in (run, scale, show):
        default = CHECKOUT / "benchmarks" / "results.json"
        command.add_argument("--results", type=Path, default=default, help="file of figures")
    names = [workload.name for workload in WORKLOADS]
    parts = [*scaling.MODES, scaling.SLOW_LINKS]
    for command, known, rounds in [(run, names, 3), (tune, names, 1), (scale, parts, 1)]:
        command.set_defaults(known=known)
        command.add_argument("--only", default=",".join(known), help="what to measure")
        command.add_argument("--rounds", type=int, default=rounds, help="samples of each figure")
        command.add_argument("--seconds", type=float, default=5, help="steady-state window")
        command.add_argument("--data_dir", type=Path, default=FASHION_DIR, help="Fashion-MNIST")
    run.add_argument("--side", choices=["both", "trainer", "peers"], default="both", help="who")
    run.add_argument("--skip_accuracy", action="store_true", help="measure only speed and memory")
    run.add_argument("--gin", action="append", default=[], help="a further binding for the trainer")
    chart = CHECKOUT / "docs" / "images" / "performance.png"
    show.add_argument("--chart", type=Path, default=chart, help="where to draw")
    return top


def one_side(workload: Workload, side: str, bindings: Sequence[str]) -> Workload:
    contenders = [
        dataclasses.replace(c, bindings=(*c.bindings, *bindings)) if isinstance(c, Product) else c
        for c in workload.contenders
        if side in ("both", "trainer" if isinstance(c, Product) else "peers")
    ]
    return dataclasses.replace(workload, contenders=tuple(contenders))


def measure(options: argparse.Namespace) -> None:
    chosen = options.only.split(",")
    if unknown := [name for name in chosen if name not in options.known]:
        raise BenchmarkError(f"--only names {unknown}. Choose from {','.join(options.known)}.")
    if options.rounds < 1 or options.seconds <= 0:
        raise BenchmarkError("--rounds and --seconds must be above 0.")
    if not (options.data_dir / "train-images-idx3-ubyte.gz").exists():
        raise BenchmarkError(
            f"Fashion-MNIST is not in {options.data_dir}. Install Debian's dataset-fashion-mnist, "
            "or give --data_dir."
        )
    order = Order(fashion_dir=str(options.data_dir.resolve()), seconds=options.seconds)
    home = options.home.resolve()
    order = dataclasses.replace(order, clicks_dir=str(environments.clicks_dir(home)))
    if options.command == "scaling":
        scaling.run(chosen, order, options.rounds, Results(options.results))
        return
    workloads = [workload for workload in WORKLOADS if workload.name in chosen]
    if options.command == "tune":
        runner.tune(workloads, order, home, options.rounds)
        return
    workloads = [one_side(workload, options.side, options.gin) for workload in workloads]
    if options.skip_accuracy:
        workloads = [dataclasses.replace(workload, to_accuracy=()) for workload in workloads]
    runner.run(workloads, order, home, options.rounds, Results(options.results))


def publish(results: Results, chart_path: Path) -> None:
    from benchmarks import chart  # Only this command needs matplotlib.

    if not results.path.exists():
        raise BenchmarkError(f"{results.path} is missing. Run `python -m benchmarks run` first.")
    print(report.markdown(results))
    if chart.draw(results, chart_path):
        print(f"Drew {chart_path}", file=sys.stderr)


def main() -> None:
    options = parser().parse_args()
    # As an exception, so that the processes under measurement are ended too.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    try:
        if options.command == "setup":
            environments.set_up(options.home.resolve())
        elif options.command == "report":
            publish(Results(options.results), options.chart)
        else:
            measure(options)
    except BenchmarkError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
