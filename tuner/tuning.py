"""Runs a plan: baselines, then the search, then the finals. Each result is stored as it ends."""

import statistics
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from tilefarm.codegen import generators
from tilefarm.codegen.iree import tools
from tilefarm.codegen.kernel import Kernel
from tilefarm.codegen.native import peaks
from tilefarm.codegen.space import Config
from tilefarm.codegen.targets import Target
from tilefarm.errors import TilefarmError
from tilefarm.results import roofline
from tilefarm.results.store import Store, Trial
from tilefarm.tuner import finals, priority, records
from tilefarm.tuner.farm import Farm, Job, Task
from tilefarm.tuner.plan import Plan, Study
from tilefarm.tuner.progress import Progress
from tilefarm.tuner.search import Search
from tilefarm.workers import jobs
from tilefarm.workers.child import JobFailed, JobTimeout
from tilefarm.workers.jobs import Outcome

DEFAULT_TRIALS = 60
TURN = 8
COMPILE_SECONDS = 120
BASELINE_SECONDS = 600  # Everything is measured against IREE's kernel, however slow it is.


@dataclass
class _State:
    study: Study
    key: str
    trials: list[Trial]
    search: Search | None = None
    running: int = 0
    exhausted: bool = False
    oracle: Kernel | None = None
    floor_us: float = 0.0  # by the card's roofline

    @property
    def baseline(self) -> Trial | None:
        """The baseline's row, if candidates can be held against it."""
        good = (t for t in self.trials if t.baseline and t.status in ("ok", "untimed"))
        return next(good, None)

    def worth(self) -> float:
        times = [trial.time_us for trial in self.trials]
        launches = self.study.weight * len(self.study.site.calls)
        return priority.worth(times, self.running, launches, self.floor_us)

    @property
    def best_us(self) -> float | None:
        return min((t.time_us for t in self.trials if t.time_us is not None), default=None)


class Tuning:
    def __init__(
        self, plan: Plan, store: Store, farm: Farm, progress: Progress, trials: int | None = None
    ) -> None:
        self.store, self.farm, self.progress, self.sweep = store, farm, progress, plan.file.sweep
        budget = self.sweep.budget
        self.limit = trials or budget.trials or (None if budget.time else DEFAULT_TRIALS)
        self.deadline = time.monotonic() + (budget.time or float("inf"))
        records.put_plan(store, plan)
        self.states = [_State(study, study.key, store.trials(study.key)) for study in plan.studies]
        for state in self.states:
            progress.add(state.key, state.study.title, self.limit, state.trials)

    def run(self) -> None:
        # Sizes of one dispatch share its baseline's kernel, and each other's finalists.
        groups = defaultdict(list)
        for state in self.states:
            groups[state.study.site.name, state.study.program.flags, state.study.card].append(state)
        self.farm.run(self._baselines(group) for group in groups.values())
        cards = {s.study.card: s.study.program.target for s in self.states if s.study.timed}
        self.farm.run(self._limits(card, target) for card, target in cards.items())
        limits = self.store.fact("limits", {})
        for state, stored in zip(self.states, self.store.studies(), strict=True):
            if stored.card in limits:
                state.floor_us = roofline.floor_us(stored, limits[stored.card])[0]
        self.farm.run(self._searcher() for _ in self.farm.slots)
        self.farm.run(self._finals(group) for group in groups.values())

    def _baselines(self, group: Sequence[_State]) -> Task[None]:
        missing = [state for state in group if not state.baseline]
        site, program = group[0].study.site, group[0].study.program
        kernel, failure = site.baseline, None
        if missing and kernel is None:
            build = generators.builder(site, program, {})
            kernel, failure = yield from _compile(Job(build, tools.COMPILE_SECONDS))
        for state in missing:
            outcome = failure
            if kernel:
                state.oracle = kernel
                seconds = max(BASELINE_SECONDS, self.sweep.budget.timeout)
                outcome = yield from self._check(state, kernel, seconds)
            assert outcome
            # A baseline that failed is tried again, for the whole study waits on it.
            state.trials = [trial for trial in state.trials if not trial.baseline]
            self._record(state, {}, kernel, outcome)

    def _limits(self, card: str, target: Target) -> Task[None]:
        if card in self.store.fact("limits", {}):
            return
        try:
            probes = yield Job(partial(peaks.probes, target), COMPILE_SECONDS)
            found = yield Job(
                partial(jobs.limits, probes, peaks.memory(target)), BASELINE_SECONDS, card
            )
        except TilefarmError as error:
            self.progress.note(f"{card}: cannot measure the roofline: {error}")
            return
        with self.store.transaction():
            self.store.put_fact("limits", {**self.store.fact("limits", {}), card: found})

    def _searcher(self) -> Task[None]:
        """Takes one candidate after another through the farm, for the neediest study."""
        while time.monotonic() < self.deadline and (state := self._neediest()):
            study, search = state.study, self.sweep.search
            state.search = state.search or Search(
                study.space, state.trials, search.seed, search.sampler
            )
            if (config := state.search.ask()) is None:
                state.exhausted = True
                if len(state.trials) + state.running == 1:
                    self.progress.note(f"{study.title}: no config in `space` fits the target")
                continue
            state.running += 1
            build = generators.builder(study.site, study.program, config)
            seconds = self.sweep.budget.timeout
            kernel, outcome = yield from _compile(Job(build, max(COMPILE_SECONDS, seconds)))
            if kernel:
                outcome = yield from self._check(state, kernel, seconds)
            assert outcome
            state.running -= 1
            state.search.tell(config, self._record(state, config, kernel, outcome).time_us)

    def _neediest(self) -> _State | None:
        def started(state: _State) -> int:
            return len(state.trials) + state.running

        able = (state for state in self.states if state.baseline and not state.exhausted)
        wanting = [state for state in able if self.limit is None or started(state) < self.limit]
        # A worker keeps only a few studies' inputs, so studies take turns of several trials.
        wanting.sort(key=lambda state: started(state) // TURN)
        if not wanting or not self.sweep.budget.time:
            return next(iter(wanting), None)
        # Cards take equal turns. Within a card, the time goes where the most is left to win.
        cards = defaultdict(list)
        for state in wanting:
            cards[state.study.card].append(state)
        rivals = min(cards.values(), key=lambda states: sum(map(started, states)))
        return max(rivals, key=_State.worth)

    def _problem(self, state: _State) -> jobs.Problem:
        """Where we cannot compute what a dispatch should give, IREE's own kernel says."""
        problem = state.study.problem
        if not problem.dispatch.opaque_outputs:
            return problem
        if state.oracle is None and state.baseline:
            state.oracle = records.kernel(self.store, state.baseline)
        return replace(problem, oracle=state.oracle)

    def _check(self, state: _State, kernel: Kernel, seconds: float) -> Task[Outcome]:
        study = state.study
        if kernel.generator == "iree" and not study.timed:
            return Outcome("untimed", "IREE's code: compiled only, and not checked")
        job = Job(partial(jobs.emulate, kernel, study.problem, seconds), seconds)
        if study.timed:
            measure = partial(jobs.measure, kernel, self._problem(state), state.best_us, seconds)
            job = Job(measure, seconds, study.card)
        early = Outcome("ok")
        if kernel.generator == "native" and study.program.target.is_gpu:
            inspect = partial(jobs.inspect, kernel, study.problem)
            early = yield from _outcome(Job(inspect, COMPILE_SECONDS))
        if early.status != "ok":
            return early
        return replace((yield from _outcome(job)), counters=early.counters)

    def _record(
        self, state: _State, config: Config, kernel: Kernel | None, outcome: Outcome
    ) -> Trial:
        samples = list(outcome.samples_us)
        with self.store.transaction():
            number = self.store.put(
                Trial(
                    study=state.key,
                    config=config,
                    generator=generators.name_of(config),
                    baseline=not config,
                    status=outcome.status,
                    finished=time.time(),
                    device=outcome.device,
                    time_us=statistics.median(samples) if samples else None,
                    message=outcome.message,
                    stopped_early=outcome.stopped_early,
                    samples_us=samples,
                    kernel=records.put(self.store, kernel) if kernel else None,
                    resources={**kernel.resources, **outcome.counters} if kernel else {},
                )
            )
        state.trials.append(self.store.trial(number))
        self.progress.update(state.key, state.trials)
        return state.trials[-1]

    def _finals(self, group: Sequence[_State]) -> Task[None]:
        """One kernel must serve every size, so each size times the finalists of them all."""
        own = {state.key: finals.finalists(state.trials) for state in group}
        for state in group:
            baseline, study = state.baseline, state.study
            if not baseline or not study.timed:
                continue
            entrants = [baseline, *(trial for found in own.values() for trial in found)]
            earlier = self.store.final(state.key)
            if earlier and set(earlier.samples_us) == {str(t.trial) for t in entrants}:
                continue
            self.progress.note(f"{study.title}: timing the finalists against IREE's kernel")
            distinct = {trial.kernel: trial for trial in entrants}
            kernels = [records.kernel(self.store, trial) for trial in distinct.values()]
            contest = partial(jobs.contest, kernels, self._problem(state), BASELINE_SECONDS)
            try:
                outcomes = yield Job(contest, BASELINE_SECONDS, study.card)
                if not outcomes[0].samples_us:
                    raise TilefarmError(outcomes[0].message)
            except TilefarmError as error:
                self.progress.note(f"{study.title}: the finals failed: {error}")
                continue
            taken = dict(zip(distinct, outcomes, strict=True))
            samples = {str(trial.trial): list(taken[trial.kernel].samples_us) for trial in entrants}
            with self.store.transaction():
                self.store.put(finals.decide(baseline, own[state.key], samples, outcomes[0].device))


def _outcome(job: Job) -> Task[Outcome]:
    try:
        outcome: Outcome = yield job
    except JobFailed as error:
        return Outcome("timeout" if isinstance(error, JobTimeout) else "crashed", str(error))
    except TilefarmError as error:
        return Outcome("invalid", str(error))
    return outcome


def _compile(job: Job) -> Task[tuple[Kernel | None, Outcome | None]]:
    try:
        return (yield job), None
    except TilefarmError as error:
        status = "timeout" if isinstance(error, JobTimeout) else "compile_error"
        return None, Outcome(status, f"while compiling: {error}")
