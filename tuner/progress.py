"""A sweep's progress, on standard error: live bars on a terminal, and plain lines in a log."""

from collections.abc import Sequence
from typing import Self

import rich.progress
from rich.console import Console
from rich.table import Column

from tilefarm.results.store import Trial

LINE_EVERY = 10  # trials, in a log, when none is a new best


def duration(microseconds: float) -> str:
    return f"{microseconds / 1000:.2f} ms" if microseconds >= 1000 else f"{microseconds:.1f} us"


def _standing(trials: Sequence[Trial]) -> str:
    times = [trial.time_us for trial in trials if trial.time_us is not None]
    baseline = next((trial.time_us for trial in trials if trial.baseline), None)
    failed = sum(trial.status not in ("ok", "untimed") for trial in trials)
    parts = [f"best {duration(min(times))}"] if times else ["untimed"] * (len(trials) > failed)
    parts += [f"IREE {duration(baseline)}"] if baseline else []
    return ", ".join(parts + [f"{failed} failed"] * bool(failed))


class Progress:
    def __init__(self, shown: bool = True) -> None:
        self._console = Console(stderr=True, quiet=not shown, markup=False, highlight=False)
        title = Column(
            no_wrap=True, overflow="ellipsis", max_width=max(20, self._console.width - 58)
        )
        self._bars = rich.progress.Progress(
            rich.progress.TextColumn("{task.description}", markup=False, table_column=title),
            rich.progress.BarColumn(10),
            rich.progress.MofNCompleteColumn(),
            rich.progress.TextColumn("{task.fields[standing]}", markup=False),
            console=self._console,
            auto_refresh=False,  # A thread that redraws would disturb a CPU that is being timed.
            transient=True,
            disable=not self._console.is_terminal,
        )
        self._studies: dict[str, tuple[rich.progress.TaskID, str, int | None]] = {}

    def __enter__(self) -> Self:
        self._bars.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._console.is_terminal:
            self._bars.stop()

    def note(self, text: str) -> None:
        self._console.print(text, soft_wrap=True, emoji=False)

    def add(self, key: str, title: str, limit: int | None, trials: Sequence[Trial]) -> None:
        bar = self._bars.add_task(
            title, total=limit, completed=len(trials), standing=_standing(trials)
        )
        self._studies[key] = (bar, title, limit)
        if trials:
            self.note(f"{title}: resuming after {len(trials)} trials")

    def update(self, key: str, trials: Sequence[Trial]) -> None:
        bar, title, limit = self._studies[key]
        self._bars.update(bar, completed=len(trials), standing=_standing(trials), refresh=True)
        times = [trial.time_us for trial in trials if trial.time_us is not None]
        improved = bool(times) and trials[-1].time_us == min(times)
        if not self._console.is_terminal and (improved or len(trials) % LINE_EVERY == 0):
            count = f"{len(trials)}/{limit}" if limit else len(trials)
            self.note(f"[{count}] {title}: {_standing(trials)}")
