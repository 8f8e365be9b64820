"""One card's share of a sweep: baselines, then the search, then the finals."""

import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from tilefarm.codegen.domain import Config
from tilefarm.codegen.kernel import Kernel
from tilefarm.results.rows import Trial
from tilefarm.tuner import contests, drift, limits
from tilefarm.tuner.standing import Standing
from tilefarm.tuner.tasks import NoDevice, Promise, Task
from tilefarm.tuner.trying import binary_of
from tilefarm.workers.jobs import Outcome

if TYPE_CHECKING:
    from tilefarm.tuner.tuning import Tuning

TURN = 8  # A worker keeps only a few studies' inputs, so studies take turns of several trials.
BEHIND = 24  # With this much room unfilled, the search is not keeping up with the devices.
AHEAD = 8  # Candidates that are compiled ahead of each device, at the most.


class Lane:
    def __init__(self, tuning: "Tuning", card: str, standings: Sequence[Standing]) -> None:
        self.card, self.standings = card, standings
        self.abandoned: NoDevice | None = None
        self._tuning, self._store, self._trying = tuning, tuning.store, tuning.trying
        self._note = tuning.progress.note
        self._running = 0
        self._drift: drift.Drift | None = None  # None while no baseline has a time
        self._turn: Standing | None = None
        self._tasks = self._phases()

    def more(self) -> Task[None] | None:
        """A task that can start now."""
        if self.abandoned or not (task := next(self._tasks, None)):
            return None
        self._running += 1
        return self._counted(task)

    def _counted(self, task: Task[None]) -> Task[None]:
        try:
            yield from task
        except NoDevice as error:
            self.abandoned = error
        self._running -= 1

    def _together(self, tasks: Iterable[Task[None]]) -> Iterator[Task[None] | None]:
        yield from tasks
        while self._running:
            yield None

    def _phases(self) -> Iterator[Task[None] | None]:
        began, timed = time.time(), self.standings[0].study.timed
        yield from self._together(self._baseline(s) for s in self.standings if not s.baseline)
        ready = [(s.study, s.baseline) for s in self.standings if s.baseline]
        if timed and ready:
            self._drift = drift.Drift(self._trying, ready, began, self._note)
        if timed and (ready or not all(s.study.needs_baseline for s in self.standings)):
            yield from self._together(
                [limits.measure(self._store, self.card, self.standings, self._note)]
            )
        while (task := self._candidate()) or self._running:
            yield task
        self._tuning.stopped(self.standings)
        if not timed:
            return
        yield from self._together(self._drift.closing() if self._drift else ())
        yield from self._together(contests.rechecks(self._trying, self.standings, self._note))
        yield from contests.of_card(self._trying, self.standings, self._note)

    def _baseline(self, standing: Standing) -> Task[None]:
        study = standing.study
        built = yield from self._trying.build(study, study.baseline_config)
        kernel = built if isinstance(built, Kernel) else None
        outcome = (yield from self._trying.check(study, kernel)) if kernel else built
        assert isinstance(outcome, Outcome)
        noted = {"binary": binary_of(kernel)} if kernel else {}
        trial = self._trying.record(study, study.baseline_config, kernel, outcome, noted)
        self._keep(standing, trial)
        if not trial.passed and not study.needs_baseline:
            self._note(f"{study.title}: IREE's kernel failed ({trial.status}); the search goes on")

    def _room(self) -> int:
        """How many trials may be under way: one on each device, and more at the compilers."""
        farm = self._tuning.farm
        devices, compilers = farm.capacity(self.card), farm.capacity(None)
        if not self.standings[0].study.timed:
            return max(1, compilers)
        return max(1, devices + max(devices, min(compilers, AHEAD * devices)))

    def _candidate(self) -> Task[None] | None:
        unfilled = self._room() - self._running
        while unfilled > 0 and (standing := self._neediest()):
            if (config := self._tuning.ask(standing, unfilled >= BEHIND)) is not None:
                return self._trial(standing, config)
        return None

    def _neediest(self) -> Standing | None:
        tuning, last = self._tuning, self._turn
        if last and last.started % TURN and not tuning.timeboxed and tuning.wants(last):
            return last
        wanting = sorted(filter(tuning.wants, self.standings), key=lambda s: s.started // TURN)
        # Against the clock, trials go where the most is left to win.
        ranked = [max(wanting, key=Standing.worth)] if wanting and tuning.timeboxed else wanting
        self._turn = next(iter(ranked), None)
        return self._turn

    def _trial(self, standing: Standing, config: Config) -> Task[None]:
        study = standing.study
        built = yield from self._trying.build(study, config)
        if isinstance(built, Outcome):
            trial = self._trying.record(study, config, None, built)
        else:
            trial = yield from self._measured(standing, config, built)
        standing.running -= 1
        self._keep(standing, trial)
        self._tuning.tell(standing, trial)

    def _measured(self, standing: Standing, config: Config, kernel: Kernel) -> Task[Trial]:
        """Configs that compile to one binary share one measurement."""
        study, binary = standing.study, binary_of(kernel)
        while binary in standing.measuring:
            yield from standing.measuring[binary].wait()
        if twin := standing.past.binaries.get(binary):
            message = f"the same binary as trial {twin.trial}. {twin.message}".strip(". ")
            outcome = Outcome(
                twin.status, message, twin.samples_us, twin.stopped_early, twin.device
            )
            outcome = replace(outcome, counters=twin.resources, conditions=twin.conditions)
            return self._trying.record(study, config, kernel, outcome, {"same_as": twin.trial})
        standing.measuring[binary] = Promise()
        try:
            outcome = yield from self._trying.check(study, kernel, standing.best_us)
            noted: dict[str, object] = {"binary": binary}
            if self._drift and outcome.samples_us:
                noted["drift"] = yield from self._drift.after(outcome)
            return self._trying.record(study, config, kernel, outcome, noted)
        finally:
            standing.measuring.pop(binary).keep(None)

    def _keep(self, standing: Standing, trial: Trial) -> None:
        standing.add(trial)
        self._tuning.progress.update(standing.study.key, standing.past.trials)
