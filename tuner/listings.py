"""A stored trial's code, as texts for a report."""

from tilefarm.codegen.iree.entry import Entry
from tilefarm.results.rows import Trial
from tilefarm.results.store import Store


class Listings:
    """Gives the code of a run's trials: call it with one."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._studies = {study.key: study for study in store.studies(outdated=True)}
        self._workloads: dict[tuple[str, ...], int] | None = None

    def __call__(self, trial: Trial) -> dict[str, str]:
        """A trial's texts.

        By title. A user's own kernel has no `dispatch_config`, and a replayed trial no code.
        """
        if trial.kernel is None:
            return {}
        from tilefarm.tuner import records  # It loads LLVM, which a run with no code can spare.

        if self._workloads is None:
            self._workloads = {
                (*pair, site.name): site.shell.workloads
                for pair, program in records.programs(self._store).items()
                for site in program.sites
            }
        kernel, study = records.kernel(self._store, trial), self._studies[trial.study]
        workloads = self._workloads.get((study.target, study.card, study.dispatch))
        entry = "" if workloads is None else Entry(study.dispatch, workloads, kernel.geometry)
        texts = {"dispatch_config": str(entry), "Assembly": kernel.asm}
        return {title: text for title, text in texts.items() if text}
