"""Runs a plan's studies within its budget, all cards at once. Each result is stored as it ends."""

import time
from collections import defaultdict
from collections.abc import Sequence

from tilefarm.codegen.space import Config
from tilefarm.results.store import Store, Trial
from tilefarm.tuner import records
from tilefarm.tuner.farm import Farm
from tilefarm.tuner.lane import Lane
from tilefarm.tuner.plan import Plan
from tilefarm.tuner.progress import Progress
from tilefarm.tuner.search import Search
from tilefarm.tuner.standing import Standing
from tilefarm.tuner.tasks import Task
from tilefarm.tuner.trying import Trying

DEFAULT_TRIALS = 60


class Tuning:
    def __init__(
        self, plan: Plan, store: Store, farm: Farm, progress: Progress, trials: int | None = None
    ) -> None:
        self.store, self.farm, self.progress, self.sweep = store, farm, progress, plan.file.sweep
        budget = self.sweep.budget
        self.limit = trials or budget.trials or (None if budget.time else DEFAULT_TRIALS)
        self.timeboxed = budget.time is not None
        self.deadline = time.monotonic() + (budget.time or float("inf"))
        self.trying = Trying(store, budget.timeout)
        records.put_plan(store, plan)
        cards = defaultdict(list)
        for study in plan.studies:
            cards[study.card].append(standing := Standing(study, store.trials(study.key)))
            progress.add(study.key, study.title, self.limit, standing.trials)
        self.lanes = [Lane(self, card, standings) for card, standings in cards.items()]

    def run(self) -> None:
        """A card that loses its last device is given up: see each lane's `abandoned`."""
        self.farm.run([], self._more)
        self.trying.builds.prune()

    def _more(self) -> Task[None] | None:
        return next(filter(None, (lane.more() for lane in self.lanes)), None)

    def _over(self, standing: Standing) -> str:
        """Why the study gets no further trial. Empty if it does."""
        if not standing.baseline:
            return "its baseline failed"
        if self.limit is not None and standing.started >= self.limit:
            return f"it has had its {self.limit} trials"
        return standing.stopped or "the time is up" * (time.monotonic() > self.deadline)

    def wants(self, standing: Standing) -> bool:
        return not self._over(standing)

    def ask(self, standing: Standing) -> Config | None:
        study, settings = standing.study, self.sweep.search
        if standing.search is None:
            standing.search = Search(study.space, standing.trials, settings.seed, settings.sampler)
        if (config := standing.search.ask()) is None:
            standing.stopped = "every config has been tried"
            if standing.started == 1:
                self.progress.note(f"{study.title}: `space` has no other config that fits")
            return None
        standing.running += 1
        return config

    def tell(self, standing: Standing, trial: Trial) -> None:
        assert standing.search
        standing.search.tell(trial.config, trial.adjusted_us)
        if not standing.running and self._over(standing):
            standing.search = None

    def stopped(self, standings: Sequence[Standing]) -> None:
        reasons = {standing.study.key: self._over(standing) for standing in standings}
        with self.store.transaction():
            self.store.put_fact("stopped", self.store.fact("stopped", {}) | reasons)
