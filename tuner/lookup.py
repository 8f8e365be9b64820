"""Exports a run's winners as a table for the user's own program: JSON, or a C header."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from tilefarm.codegen import codec, targets
from tilefarm.codegen.source.recipe import Unit
from tilefarm.errors import InputError, suggest
from tilefarm.results.rows import Study, Trial
from tilefarm.results.store import Store
from tilefarm.tuner import selection
from tilefarm.tuner.kernel_study import Origin
from tilefarm.tuner.sizes import values_in
from tilefarm.tuner.winner_header import header

FORMAT = 1
FILES = {"json": "winners.json", "header": "winners.h"}


@dataclass(frozen=True)
class Winner:
    kernel: str
    target: str
    card: str
    size: dict[str, float]
    trial: int | None
    config: dict[str, Any]
    # `faster` or `same` after the finals; or else `unconfirmed`, `untimed` or `replayed`
    verdict: str
    time_us: float | None
    speedup: float | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    # The rest is known for a user's own kernel, at this size.
    options: list[str] = field(default_factory=list)
    workgroup_size: tuple[int, ...] = ()
    workgroup_count: tuple[int, ...] = ()
    shared_bytes: int = 0


def export(
    store: Store,
    out: Path,
    format: str,
    *,
    target: str | None = None,
    card: str | None = None,
    size: str | None = None,
    trials: Sequence[int] = (),
) -> Path:
    """`out` is the file to write if it has an ending, or else a folder for it. Returns the file."""
    if format not in FILES:
        raise InputError(f"there is no format {format!r}. {suggest(format, ['iree', *FILES])}")
    found = winners(store, target, card, size, trials)
    path = out if out.suffix and not out.is_dir() else out / FILES[format]
    document = {"format": FORMAT, "winners": list(map(asdict, found))}
    text = header(found) if format == "header" else json.dumps(document, indent=2) + "\n"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
    return path


def winners(
    store: Store, target: str | None, card: str | None, size: str | None, trials: Sequence[int]
) -> list[Winner]:
    """A trial that is named stands in for its study's winner."""
    rows = [(study, label) for study in store.studies() for label in study.sizes]
    for what, asked in (("target", target), ("card", card), ("size", size)):
        options = [label if what == "size" else getattr(study, what) for study, label in rows]
        selection.check(what, asked, options)
        rows = [row for row, option in zip(rows, options, strict=True) if asked in (None, option)]
    named: dict[str, Trial] = {}
    for trial in (selection.exportable(store, number) for number in trials):
        if trial.study not in [study.key for study, _ in rows] or trial.study in named:
            raise InputError(f"trial {trial.trial} is not the only one named of a chosen study")
        named[trial.study] = trial
    found = [_winner(store, study, label, named.get(study.key)) for study, label in rows]
    if not any(found):
        raise InputError("no trial was timed, so there is no winner; name one with --trial")
    return list(filter(None, found))


def _winner(store: Store, study: Study, label: str, trial: Trial | None) -> Winner | None:
    final, leader = store.final(study.key), store.standing(study.key)[2]
    if trial is None:
        if not (number := final.trial if final else leader):
            return None
        trial = store.trial(number)
    named = (study.dispatch, study.target, study.card, values_in(label), trial.trial, trial.config)
    verdict = "untimed" if trial.time_us is None else "unconfirmed"
    winner = Winner(*named, verdict, trial.time_us, metrics=trial.metrics)
    if final and final.trial == trial.trial:
        winner = replace(
            winner, verdict=final.verdict, time_us=final.time_us, speedup=final.speedup
        )
    if study.replayed:
        return replace(winner, verdict="replayed")
    if store.fact("subject"):
        return winner
    origin = codec.loads(Origin, store.blob(study.program))
    chip = targets.Target("cpu", "") if study.target == "cpu" else targets.gpu(study.target)
    unit = Unit(origin.recipe_for(trial.config), chip, trial.config, origin.names)
    winner = replace(winner, options=[*unit.macros, *unit.options], shared_bytes=unit.shared_bytes)
    return replace(winner, workgroup_size=unit.size, workgroup_count=unit.count)
