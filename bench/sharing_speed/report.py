"""Lays out the rows, and compares them with the goals."""

from .batch_timing import Rate
from .weight_timing import Latencies

WEIGHTS_HEADING = f"{'workload':9}{'contender':18}{'arrival ms':>11}{'held up ms':>11}{'versions':>9}  setting"
BATCHES_HEADING = f"{'workload':9}{'contender':18}{'samples/s':>11}{'GPU MiB':>11}{'run s':>9}  setting"
# How many times as fast as the best row of another family cuev should be.
_GOALS = {
    "weights": [("queue", "a state_dict through a queue", 5.0)],
    "jpeg": [("stock", "four stock loaders", 3.5), ("TensorSocket", "TensorSocket", 1.0)],
    "uint8": [("TensorSocket", "TensorSocket", 2.0)],
}


class Report:
    """Prints each row as it comes."""

    def __init__(self) -> None:
        self.failures: list[str] = []
        self._best: dict[tuple[str, str], float] = {}

    def add(self, workload: str, family: str, setting: str, figures: Latencies | Rate) -> None:
        if isinstance(figures, Latencies):
            speed = 1 / figures.arrival_ms
            columns = f"{figures.arrival_ms:11.3f}{figures.held_up_ms:11.3f}{figures.versions:9}"
        else:
            speed = figures.samples_a_second
            columns = f"{speed:11.0f}{figures.gpu_mib:11.0f}{figures.run_seconds:9.1f}"
        self._best[workload, family] = max(speed, self._best.get((workload, family), 0))
        print(f"{workload:9}{family:18}{columns}  {setting}", flush=True)

    def fail(self, workload: str, family: str, setting: str, error: Exception) -> None:
        self.failures.append(f"{workload}: {family} ({setting}) gave no result")
        print(f"{workload:9}{family:18}{'no result':>11}{'':20}  {setting}\n{error}", flush=True)

    def goal_lines(self) -> list[str]:
        found = []
        for workload, goals in _GOALS.items():
            for family, description, goal in goals:
                if self._best.keys() >= {(workload, "cuev"), (workload, family)}:
                    got = self._best[workload, "cuev"] / self._best[workload, family]
                    outcome = "met" if got >= goal else "MISSED"
                    found.append(f"{workload}: {got:.2f} times as fast as {description}; goal {goal}: {outcome}")
        return found
