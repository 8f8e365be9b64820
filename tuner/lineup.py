"""What a benchmark times: each study's baseline, and a sweep's `configs` or a run's winners."""

import contextlib
import dataclasses
import tempfile
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from tilefarm.codegen.space import Config, Space
from tilefarm.errors import InputError
from tilefarm.results import comparison
from tilefarm.results.store import Store
from tilefarm.tuner import plan, records, sweep_file
from tilefarm.tuner.farm import Farm
from tilefarm.tuner.study import Study
from tilefarm.tuner.sweep import Sweep
from tilefarm.tuner.sweep_file import SweepFile, suggest

REPLAYED = "a recorded space has no kernels to time"


@dataclass(frozen=True)
class Lineup:
    plan: plan.Plan
    configs: dict[Study, dict[str, Config]]  # by role, which names a row of a comparison


def _baselines(planned: plan.Plan) -> Lineup:
    return Lineup(planned, {s: {comparison.BASELINE: s.baseline_config} for s in planned.studies})


def of_sweep(file: SweepFile, farm: Farm) -> Lineup:
    """A listed config is timed in every study that allows it."""
    if file.sweep.recorded:
        raise file.error(("recorded",), REPLAYED)
    lineup = _baselines(plan.make(file, farm))
    studies = lineup.plan.studies
    for position, given in enumerate(file.sweep.configs):
        whole = {study: config for study in studies if (config := _completed(study, given))}
        if not whole:
            raise _refusal(file, position, studies)
        for study, config in whole.items():
            lineup.configs[study][comparison.label(given)] = config
    return lineup


def _completed(study: Study, given: Config) -> Config | None:
    """What it leaves out is as in the baseline, or in the search's first guess that fits."""
    space = study.space
    firsts = [{name: values[0] for name, values in space.values().items()}]
    if isinstance(space, Space):
        firsts = [
            {"template": name} | {p: v[0] for p, v in own.items()}
            for name, own in space.choices.items()
        ]
    rests = [study.baseline_config, *space.starts(), *firsts]
    return next((rest | given for rest in rests if rest | given in space), None)


def _refusal(file: SweepFile, position: int, studies: list[Study]) -> InputError:
    known = defaultdict(list)
    for name, values in (pair for study in studies for pair in study.space.values().items()):
        known[name] += values
    for name, value in file.sweep.configs[position].items():
        place = ("configs", position, name)
        if name not in known:
            hint = suggest(name, known) if known else "The sweep has no `space`."
            return file.error(place, f"there is no such parameter. {hint}")
        if value not in known[name]:
            return file.error(place, f"{value!r} is not among its values: add it under `space`")
    return file.error(("configs", position), "the constraints, or the target, do not allow it")


def of_run(folder: Path, farm: Farm) -> Lineup:
    """The run's sweep is planned again, so its files are read and compiled as they are today."""
    with contextlib.closing(Store(folder)) as store, tempfile.TemporaryDirectory() as spare:
        lineup = _baselines(plan.make(_sweep_of(store, Path(spare)), farm, records.contests(store)))
        earlier = [(study, comparison.roles(store, study)) for study in store.studies()]
    for study, configs in lineup.configs.items():
        alike = [
            (old.card != study.card, roles)
            for old, roles in earlier
            if (old.dispatch, old.target) == (study.name, study.target.name)
            if set(old.sizes) & set(study.sizes)
        ]
        if not alike:
            lineup.plan.notes.append(
                f"{study.title} is not in {folder}: only its baseline is timed"
            )
        for role, trial in min(alike, key=lambda pair: pair[0], default=(0, {}))[1].items():
            if trial.baseline:
                configs[role] = study.baseline_config
            elif trial.config in study.space:
                configs[role] = trial.config
            else:
                lineup.plan.notes.append(f"{study.title}: trial {trial.trial} no longer applies")
    return lineup


def _sweep_of(store: Store, spare: Path) -> SweepFile:
    """A program that is no longer on disk is written to `spare`, from the run's own copy."""
    if any(study.replayed for study in store.studies()):
        raise InputError(f"{store.folder}: {REPLAYED}")
    if not store.fact("sweep"):
        raise InputError(f"{store.folder} holds no sweep yet")
    usual = Sweep.model_construct().model_dump()
    keys = {k: v for k, v in store.fact("sweep").items() if v != usual.get(k) and k != "search"}
    if store.fact("subject"):
        subject = records.subject(store)
        keys["input"] = subject.name
        if Path(subject.name).is_absolute() and not Path(subject.name).exists():
            keys["input"] = spare / f"{Path(subject.name).stem}.mlir"
            keys["input"].write_bytes(subject.source)
    home = Path(store.fact("file", ["."])[0])
    return dataclasses.replace(sweep_file.load(keys), path=home / "(the run's sweep)")
