"""One panel of bars for each measured workload."""

from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.product import Product
from benchmarks.results import Results
from benchmarks.workloads import WORKLOADS

OURS, THEIRS = "#1f6fb2", "#a9b0b8"


def draw(results: Results, path: Path) -> bool:
    """Returns False, and draws nothing, when no workload has been measured."""
    panels = {}
    for workload in WORKLOADS:
        rates = [
            (c, results.spread(workload.name, c.name, "examples_per_second"))
            for c in workload.contenders
        ]
        if measured := [(contender, rate) for contender, rate in rates if rate]:
            panels[workload.title] = measured
    if not panels:
        return False
    heights = [len(bars) for bars in panels.values()]
    figure = Figure((8, 0.24 * sum(heights) + 0.4 * len(panels) + 0.5), layout="constrained")
    grid = figure.subplots(len(panels), 1, height_ratios=heights, squeeze=False)
    for axes, (title, bars) in zip(grid[:, 0], panels.items(), strict=True):
        longest = max(rate.high for _, rate in bars)
        for row, (contender, rate) in enumerate(bars):
            axes.barh(row, rate.median, color=OURS if isinstance(contender, Product) else THEIRS)
            axes.hlines(row, rate.low, rate.high, color="black", linewidth=1)
            axes.text(rate.high + longest / 100, row, f"{rate.median / 1e3:.1f}", va="center")
        axes.set_yticks(range(len(bars)), [contender.name for contender, _ in bars])
        axes.set(xticks=[], xlim=(0, longest * 1.1), ylim=(len(bars) - 0.5, -0.5))
        axes.tick_params(left=False)
        axes.set_title(title, loc="left", fontsize=10, fontweight="bold")
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.supxlabel("Thousands of examples a second: median and range, a scale a panel", size=10)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)
    return True
