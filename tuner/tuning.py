"""Runs a plan's studies within its budget, all cards at once. Each result is stored as it ends."""

from collections import defaultdict
from collections.abc import Sequence

from tilefarm.codegen.domain import Config
from tilefarm.results.rows import Trial
from tilefarm.results.store import Store
from tilefarm.tuner import records, stopping
from tilefarm.tuner.farm import Farm
from tilefarm.tuner.history import History, of_recorded
from tilefarm.tuner.lane import Lane
from tilefarm.tuner.plan import Plan
from tilefarm.tuner.progress import Progress
from tilefarm.tuner.sampler_names import name_of
from tilefarm.tuner.search import Search
from tilefarm.tuner.standing import Standing
from tilefarm.tuner.tasks import Task
from tilefarm.tuner.transfer import Source
from tilefarm.tuner.trying import Trying


class Tuning:
    def __init__(
        self,
        plan: Plan,
        store: Store,
        farm: Farm,
        progress: Progress,
        trials: int | None = None,
        history: History | None = None,
    ) -> None:
        self.store, self.farm, self.progress, self.sweep = store, farm, progress, plan.file.sweep
        budget = self.sweep.budget
        self.allowance = stopping.Allowance(self.sweep, trials)
        self.history = history or History(plan.file)
        self._credited: set[tuple[str, str]] = set()  # cards and drivers, of measured spaces
        self.timeboxed = budget.time is not None
        self.trying = Trying(store, budget.timeout)
        records.put_plan(store, plan)
        for note in self.history.notes(store):
            progress.note(note)
        cards = defaultdict(list)
        for study in plan.studies:
            with store.transaction():  # An edit of the space may have put other values first.
                store.rebase(study.key, study.baseline_config)
            cards[study.card].append(standing := Standing(study, store))
            progress.add(study.key, study.title, self.allowance.limit, (), standing.count)
        self.lanes = [Lane(self, card, standings) for card, standings in cards.items()]

    def run(self) -> None:
        """A card that loses its last device is given up: see each lane's `abandoned`."""
        self.farm.run([], self._more)
        self.trying.builds.prune()

    def _more(self) -> Task[None] | None:
        return next(filter(None, (lane.more() for lane in self.lanes)), None)

    def _over(self, standing: Standing) -> str:
        """Why the study gets no further trial. Empty if it does."""
        if not standing.baseline and standing.study.needs_baseline:
            return "its baseline failed"
        budget, spent = self.sweep.budget, self.allowance.reason(standing.started)
        watched = not (standing.stopped or spent) and (budget.stall or budget.roofline)
        if watched and (
            early := standing.past.gains.reason(budget.stall, budget.roofline, standing.floor_us)
        ):
            standing.stopped = early  # A late result does not start it again.
            self.progress.note(f"{standing.study.title}: {early}")
        return standing.stopped or spent

    def wants(self, standing: Standing) -> bool:
        return not self._over(standing)

    def ask(self, standing: Standing, hurried: bool) -> Config | None:
        study = standing.study
        standing.search = standing.search or self._search(standing)
        if (config := standing.search.ask(hurried)) is None:
            standing.stopped = stopping.EXHAUSTED
            if standing.started == 1:
                self.progress.note(f"{study.title}: `space` has no other config that fits")
            return None
        standing.running += 1
        return config

    def _search(self, standing: Standing) -> Search:
        study, settings = standing.study, self.sweep.search
        wanted = not self.history.is_off and name_of(settings.sampler) == "default"
        found, leads = study.measured() if wanted else ([], [])
        for card, driver in {(each.card, each.driver) for each in found} - self._credited:
            self._credited.add((card, driver))
            self.progress.note(f"history: learning from trials measured on {card} ({driver})")
        shipped = [of_recorded(each) for each in found]

        def sources() -> list[Source]:
            return [*shipped, *self.history.sources(self.store, study.key)]

        trials = standing.past.trials
        return Search(study.space, trials, settings.seed, settings.sampler, sources, leads)

    def tell(self, standing: Standing, trial: Trial) -> None:
        assert standing.search
        standing.search.tell(trial.config, trial.adjusted_us)
        if not standing.running and self._over(standing):
            standing.search = None

    def stopped(self, standings: Sequence[Standing]) -> None:
        reasons = {standing.study.key: self._over(standing) for standing in standings}
        with self.store.transaction():
            self.store.update_fact("stopped", reasons)
