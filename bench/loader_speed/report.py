"""Compares the figures with the goals, and draws them."""

from dataclasses import dataclass
from pathlib import Path

from .contenders import Contender
from .measure import Figures
from .workloads import Workload

HEADING = (
    f"{'workload':9}{'loader':8}{'batches/s':>10}{'first ms':>9}{'cores':>6}{'host MiB':>9}{'GPU MiB':>8}  setting"
)
_COLOURS = {"stock": "#9aa0a6", "SPDL": "#e8a33d", "cuev": "#1a73e8", "ceiling": "#d2e3fc"}
_LEGEND = {"stock": "PyTorch's DataLoader", "ceiling": "Bare loop over pinned slots"}


@dataclass
class Result:
    work: Workload
    contender: Contender
    figures: Figures

    def __str__(self) -> str:
        figures = self.figures
        return (
            f"{self.work.name:9}{self.contender.family:8}{figures.batches_a_second:10.1f}{figures.first_batch_ms:9.0f}"
            f"{figures.trainer_cores:6.2f}{figures.host_mib:9.0f}{figures.gpu_mib:8.0f}  {self.contender.setting}"
        )


def slowest_first(results: list[Result]) -> list[Result]:
    return sorted(results, key=lambda each: each.figures.batches_a_second)


def best_by_family(results: list[Result], work: Workload) -> dict[str, Result]:
    return {each.contender.family: each for each in slowest_first(results) if each.work is work}


def _best(results: list[Result], work: Workload) -> dict[str, Figures]:
    return {family: each.figures for family, each in best_by_family(results, work).items()}


def goal_lines(results: list[Result], work: Workload) -> list[str]:
    best = _best(results, work)
    if "cuev" not in best or "stock" not in best:
        return []
    ours, stock = best["cuev"], best["stock"]
    at_least = [("times the stock loader's rate", ours.batches_a_second / stock.batches_a_second, work.goal)]
    at_most = [("times its time to the first batch", ours.first_batch_ms / stock.first_batch_ms, 1.5)]
    if work.name == "jpeg":
        at_most.append(("of its trainer's CPU", ours.trainer_cores / stock.trainer_cores, 0.25))
    for family, goal in [("ceiling", 0.85), ("SPDL", 1.0)] if work.name == "uint8" else []:
        if family in best:
            at_least.append(
                (f"times the rate of {family}", ours.batches_a_second / best[family].batches_a_second, goal)
            )
    rows = [(*row, row[1] >= row[2]) for row in at_least] + [(*row, row[1] <= row[2]) for row in at_most]
    return [
        f"{work.name}: {got:.2f} {what}; goal {goal}: {'met' if met else 'MISSED'}" for what, got, goal, met in rows
    ]


def draw(results: list[Result], workloads: list[Workload], machine: str, path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 3), layout="constrained")
    axes, width = figure.subplots(), 0.21
    best = [_best(results, work) for work in workloads]
    for position, (family, colour) in enumerate(_COLOURS.items()):
        bars = {
            group + (position - 1.5) * width: figures[family].batches_a_second / figures["stock"].batches_a_second
            for group, figures in enumerate(best)
            if family in figures and "stock" in figures
        }
        drawn = axes.bar(list(bars), list(bars.values()), width, color=colour, label=_LEGEND.get(family, family))
        axes.bar_label(drawn, fmt="%.1f", fontsize=7, fontweight="bold" if family == "cuev" else "normal")
    axes.set_xticks(range(len(workloads)), [work.title for work in workloads])
    axes.set_title(f"Batches a second, with PyTorch's DataLoader as 1, on {machine}", fontsize=10)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, fontsize=8)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "cuev"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None} if path.suffix == ".svg" else None)
