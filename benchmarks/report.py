"""The results as Markdown tables."""

import itertools
from collections.abc import Iterator, Sequence

from benchmarks import scaling
from benchmarks.results import Results, Spread
from benchmarks.workloads import WORKLOADS

RATE = "examples_per_second"
MISSING = "-"

Rows = Iterator[Sequence[str]]


def markdown(results: Results) -> str:
    tables = [
        _table("Speed", "Workload|Over|Ratio", _ratios(results)),
        _table(
            "Every contender",
            "Workload|Contender|Thousand examples a second|Seconds to the score|Thousand examples",
            _contenders(results),
        ),
        _table("Decoding files, once", "Source|Seconds before the first step", _decoding(results)),
        _table(
            "Peak resident memory",
            "Workload|Task|trainer, MB|Peer|Peer, MB|Ratio",
            _memory(results),
        ),
        _table(
            f"Scaling, with a {scaling.WAIT_SECONDS * 1e3:g} ms wait as each worker's step",
            "Mode|Link|Workers|Steps a second|Efficiency"
            "|Time spent computing|MB a step|Calls a step|ps CPU, ms a step",
            _scaling(results),
        ),
        _table(
            f"Options at 1 Gbit/s, after {scaling.SLOW_LINK_EXAMPLES:,} examples",
            "Transfer|Thousand examples a second|kB an example|Accuracy",
            _slow_links(results),
        ),
    ]
    machines = results.read()["machines"]
    method = "Medians, with the range in brackets." + "".join(
        f"\nOn {machine}: {', '.join(name for name in machines if machines[name] == machine)}."
        for machine in dict.fromkeys(machines.values())
    )
    return "\n\n".join([method, *filter(None, tables)])


def _table(title: str, header: str, rows: Rows) -> str:
    columns, body = header.split("|"), list(rows)
    lines = (f"| {' | '.join(row)} |" for row in [columns, ["---"] * len(columns), *body])
    return "\n".join([f"### {title}", "", *lines]) if body else ""


def _cell(spread: Spread | None, digits: int = 1, unit: float = 1) -> str:
    if spread is None:
        return MISSING
    median, low, high = (
        f"{v / unit:,.{digits}f}" for v in (spread.median, spread.low, spread.high)
    )
    return median if low == high else f"{median} ({low} to {high})"


def _ratios(results: Results) -> Rows:
    for workload in WORKLOADS:
        for each in workload.comparisons:
            if ratio := results.ratio(workload.name, each.ours, each.others, RATE):
                yield [workload.title, each.label, _cell(ratio, 2)]


def _contenders(results: Results) -> Rows:
    for workload in WORKLOADS:
        for contender in workload.contenders:
            key = (workload.name, contender.name)
            if rate := results.spread(*key, RATE):
                seconds = _cell(results.spread(*key, "seconds_to_accuracy"))
                examples = _cell(results.spread(*key, "examples_to_accuracy"), 0, 1e3)
                yield [workload.title, contender.name, _cell(rate, 1, 1e3), seconds, examples]


def _decoding(results: Results) -> Rows:
    for workload in WORKLOADS:
        for contender in workload.contenders:
            if seconds := results.spread(workload.name, contender.name, "decode_seconds"):
                yield [contender.name, _cell(seconds)]


def _memory(results: Results) -> Rows:
    for workload in WORKLOADS:
        ours, peer = workload.memory
        for task in ("worker", "ps"):
            figure = f"{task}_megabytes"
            if ratio := results.ratio(workload.name, ours, [peer], figure):
                sizes = [_cell(results.spread(workload.name, n, figure), 0) for n in (ours, peer)]
                yield [workload.title, task, sizes[0], peer, sizes[1], f"{ratio.median:.2f}"]


def _scaling(results: Results) -> Rows:
    """A step is one worker's. Efficiency is against one worker, in that mode and on that link."""
    for mode, link, workers in itertools.product(scaling.MODES, scaling.LINKS, scaling.SIZES):
        key = (f"scaling/{mode}", scaling.case_name(link, workers))
        if rate := results.spread(*key, "steps_per_second"):
            gain = results.ratio(*key, [scaling.case_name(link, 1)], "steps_per_second")
            yield [
                mode,
                link,
                str(workers),
                _cell(rate),
                f"{gain.median / workers:.0%}" if gain else MISSING,
                f"{rate.median * scaling.WAIT_SECONDS / workers:.0%}",
                _cell(results.spread(*key, "bytes_per_step"), 2, 1e6),
                _cell(results.spread(*key, "calls_per_step")),
                _cell(results.spread(*key, "ps_cpu_ms_per_step")),
            ]


def _slow_links(results: Results) -> Rows:
    for option in scaling.SLOW_LINK_OPTIONS:
        key = (f"scaling/{scaling.SLOW_LINKS}", option)
        if rate := results.spread(*key, RATE):
            traffic = _cell(results.spread(*key, "bytes_per_example"), 1, 1e3)
            yield [option, _cell(rate, 1, 1e3), traffic, _cell(results.spread(*key, "accuracy"), 3)]
