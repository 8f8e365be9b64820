"""How far one study has come. Adding a trial costs the same however many it has."""

from collections.abc import Iterable

from tilefarm.results.store import Trial
from tilefarm.tuner.search import Search
from tilefarm.tuner.stopping import Gains
from tilefarm.tuner.study import Study
from tilefarm.tuner.tasks import Promise


class Standing:
    def __init__(self, study: Study, stored: Iterable[Trial]) -> None:
        self.study, self.trials = study, list[Trial]()
        self.baseline: Trial | None = None  # its row, if candidates can be held against it
        self.best_us: float | None = None
        self.floor_us = 0.0  # by the card's roofline
        self.running = 0
        self.search: Search | None = None  # rebuilt from the trials when one more is wanted
        self.stopped = ""  # why no more are
        self.binaries: dict[str, Trial] = {}
        self.measuring: dict[str, Promise[None]] = {}
        self.gains = Gains()
        for trial in stored:
            # A baseline that failed is tried again, for the whole study waits on it.
            if not trial.baseline or trial.status in ("ok", "untimed"):
                self.add(trial)

    def add(self, trial: Trial) -> None:
        self.trials.append(trial)
        self.gains.add(trial.adjusted_us)
        if trial.baseline and trial.status in ("ok", "untimed"):
            self.baseline = trial
        if trial.time_us is not None:
            self.best_us = min(trial.time_us, self.best_us or trial.time_us)
        if binary := trial.conditions.get("binary"):
            self.binaries.setdefault(binary, trial)

    @property
    def started(self) -> int:
        return len(self.trials) + self.running

    def worth(self) -> float:
        launches = self.study.weight * self.study.launches
        return self.gains.worth(self.running, launches, self.floor_us)
