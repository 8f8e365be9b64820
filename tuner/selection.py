"""Which of a run's targets, cards, sizes and trials the user wants exported."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from tilefarm.codegen.program import Program
from tilefarm.errors import InputError, suggest
from tilefarm.results.rows import Study, Trial
from tilefarm.results.store import Store
from tilefarm.tuner import records


@dataclass(frozen=True)
class Selection:
    target: str | None = None
    card: str | None = None
    size: str | None = None
    trials: Sequence[int] = ()


def check(what: str, asked: str | None, options: Iterable[str]) -> None:
    if asked is not None and asked not in (known := list(options)):
        raise InputError(f"the run has no {what} {asked!r}. {suggest(asked, known)}")


def exportable(store: Store, number: int) -> Trial:
    if not (trial := store.trial(number)).passed:
        why = f"{trial.status}: {trial.message}"
        raise InputError(f"trial {number} failed, and cannot be exported: {why}")
    return trial


def named_trials(
    store: Store, studies: Sequence[Study], numbers: Sequence[int]
) -> list[tuple[Study, Trial]]:
    """At most one for each dispatch and target."""
    by_key = {study.key: study for study in studies}
    found: dict[tuple[str, str], tuple[Study, Trial]] = {}
    for trial in (exportable(store, number) for number in numbers):
        if trial.study not in by_key:
            raise InputError(f"trial {trial.trial} belongs to an earlier form of the sweep")
        study = by_key[trial.study]
        other = found.setdefault((study.target, study.dispatch), (study, trial))[1]
        if other != trial:
            raise InputError(f"trials {other.trial} and {trial.trial} are both of {study.dispatch}")
    return list(found.values())


def programs_for(
    store: Store, selection: Selection, named: set[tuple[str, str]]
) -> dict[tuple[str, str], Program]:
    """With trials named, only their targets are exported."""
    programs = records.programs(store)
    for position, wanted in enumerate((selection.target, selection.card)):
        check(("target", "card")[position], wanted, (pair[position] for pair in programs))
        programs = {pair: p for pair, p in programs.items() if wanted in (None, pair[position])}
    if named - set(programs):
        raise InputError("a trial that is named is not of the target and card that are named")
    programs = {pair: program for pair, program in programs.items() if not named or pair in named}
    for target in {target for target, _ in programs}:
        cards = [card for other, card in programs if other == target]
        if len(cards) > 1:
            raise InputError(f"{target} was tuned on several cards; choose with --card: {cards}")
    return programs
