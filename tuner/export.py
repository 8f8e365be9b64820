"""Hands a run's winners back to IREE. An export is written only once it is shown to work."""

import dataclasses
import tempfile
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from tilefarm.codegen import dtypes
from tilefarm.codegen.iree import bundle, tools
from tilefarm.codegen.program import Program
from tilefarm.errors import InputError, TilefarmError
from tilefarm.results.store import Store, Study, Trial
from tilefarm.tuner import records, winners
from tilefarm.tuner.farm import Farm, Job, LocalFarm
from tilefarm.tuner.plan import EMULATOR
from tilefarm.tuner.records import Subject
from tilefarm.tuner.sweep_file import suggest
from tilefarm.workers import vmfb
from tilefarm.workers.device import DeviceInfo
from tilefarm.workers.reference import roundoff

CONVERTED = "model.mlirbc"
RUN_SECONDS = 3600
SLOWER = 0.97  # The whole program is slower if even the top of its interval is below this.


@dataclass(frozen=True)
class Selection:
    target: str | None = None
    card: str | None = None
    size: str | None = None
    trials: Sequence[int] = ()


@dataclass(frozen=True)
class Exported:
    """One target's folder."""

    folder: Path
    target: str
    card: str
    trials: dict[str, int]  # by dispatch
    proof: str  # `ran` or `compiled only`
    comparisons: dict[str, list[vmfb.Comparison]]  # of the whole program, by size
    notes: list[str]


def export(store: Store, out: Path, selection: Selection, farm: Farm) -> list[Exported]:
    subject, studies = records.subject(store), store.studies()
    labels = [size.label for size in subject.sizes]
    if selection.size is not None and selection.size not in labels:
        raise InputError(
            f"the run has no size {selection.size!r}. {suggest(selection.size, labels)}"
        )
    forced = _forced(store, studies, selection.trials)
    programs = _programs(store, selection, {(s.target, s.card) for s, _ in forced})
    devices = farm.discover(sorted({program.target.kind for program in programs.values()}))
    results = []
    for (target, card), program in programs.items():
        by_dispatch = defaultdict(list)
        for study in studies:
            if (study.target, study.card) == (target, card):
                by_dispatch[study.dispatch].append(study)
        mine = {s.dispatch: trial for s, trial in forced if (s.target, s.card) == (target, card)}
        chosen, notes = dict(mine), []
        for dispatch in (name for name in by_dispatch if name not in mine):
            winner, slower = winners.choose(store, by_dispatch[dispatch], selection.size)
            chosen |= {dispatch: winner} if winner else {}
            notes += slower
        chosen = {name: trial for name, trial in chosen.items() if not trial.baseline}
        notes += [f"trial {t.trial} is untimed" for t in chosen.values() if t.status == "untimed"]
        if not chosen:
            why = (
                "no trial was timed; name one with --trial"
                if card == EMULATOR
                else "none is faster"
            )
            notes.append(f"IREE's own kernels stay: {why}")
        same = [d for d in devices if d.target.name == target and card in (d.card, EMULATOR)]
        folder = out / target.replace(":", "-")
        trials = {name: trial.trial or 0 for name, trial in chosen.items()}
        result = Exported(folder, target, card, trials, "compiled only", {}, notes)
        strict = not mine and selection.size is None
        results.append(_prove(store, subject, program, result, farm, same, strict))
    if subject.shapes is not None:  # Plain iree-compile does not read ONNX.
        (out / CONVERTED).write_bytes(subject.source)
    return results


def _forced(
    store: Store, studies: Sequence[Study], numbers: Sequence[int]
) -> list[tuple[Study, Trial]]:
    by_key, found = (
        {study.key: study for study in studies},
        dict[tuple[str, str], tuple[Study, Trial]](),
    )
    for trial in map(store.trial, numbers):
        if trial.study not in by_key:
            raise InputError(f"trial {trial.trial} belongs to an earlier form of the sweep")
        if trial.status not in ("ok", "untimed"):
            raise InputError(
                f"trial {trial.trial} cannot be exported: {trial.status}: {trial.message}"
            )
        study = by_key[trial.study]
        other = found.setdefault((study.target, study.dispatch), (study, trial))[1]
        if other != trial:
            raise InputError(f"trials {other.trial} and {trial.trial} are both of {study.dispatch}")
    return list(found.values())


def _programs(
    store: Store, selection: Selection, named: set[tuple[str, str]]
) -> dict[tuple[str, str], Program]:
    """With trials named, only their targets are exported."""
    programs = records.programs(store)
    for position, wanted in enumerate((selection.target, selection.card)):
        known = list(dict.fromkeys(pair[position] for pair in programs))
        if wanted is not None and wanted not in known:
            what = ("target", "card")[position]
            raise InputError(f"the run has no {what} {wanted!r}. {suggest(wanted, known)}")
        programs = {pair: p for pair, p in programs.items() if wanted in (None, pair[position])}
    if named - set(programs):
        raise InputError("a trial that is named is not of the target and card that are named")
    programs = {pair: program for pair, program in programs.items() if not named or pair in named}
    for target in {target for target, _ in programs}:
        cards = [card for other, card in programs if other == target]
        if len(cards) > 1:
            raise InputError(f"{target} was tuned on several cards; choose with --card: {cards}")
    return programs


def _prove(
    store: Store,
    subject: Subject,
    program: Program,
    result: Exported,
    farm: Farm,
    devices: Sequence[DeviceInfo],
    strict: bool,
) -> Exported:
    """Build, read back and, with a device, run. If `strict`, a slower program is a failure."""
    trials = {name: store.trial(number) for name, number in result.trials.items()}
    kernels = {name: records.kernel(store, trial) for name, trial in trials.items()}
    files, manifest = bundle.contents(program, kernels, result.folder)
    with tempfile.TemporaryDirectory() as scratch, LocalFarm() as local:
        bundle.write(Path(scratch), files, manifest)
        build = partial(bundle.build, Path(scratch), subject.source, subject.name)
        tuned = local.call(Job(build, tools.COMPILE_SECONDS)).vmfb
        if devices and kernels:
            build_untuned = partial(tools.iree_compile, subject.source, program.flags, subject.name)
            untuned = local.call(Job(build_untuned, tools.COMPILE_SECONDS)).data
            compare = partial(vmfb.compare, untuned, tuned, program.function)
            for size in subject.sizes:
                job = partial(compare, size.inputs(), _narrowest(program))
                result.comparisons[size.label] = farm.call(Job(job, RUN_SECONDS, devices[0].card))
            result = dataclasses.replace(result, proof="ran")
            weights = [size.weight for size in subject.sizes]
            result.notes.extend(slowdowns(result.comparisons, weights, strict))

    for name, trial in trials.items():
        facts = {"trial": trial.trial, "config": trial.config, "timed": trial.status == "ok"}
        manifest["dispatches"][name] |= facts
    measured = {
        size: list(map(dataclasses.asdict, found)) for size, found in result.comparisons.items()
    }
    manifest |= {"input": subject.name, "onnx_shapes": subject.shapes}
    manifest |= {"card": result.card, "proof": result.proof, "whole_program": measured}
    bundle.write(result.folder, files, manifest)
    return result


def slowdowns(
    comparisons: Mapping[str, Sequence[vmfb.Comparison]], weights: Sequence[float], strict: bool
) -> list[str]:
    """A note for each size that got slower. If `strict`, raise if the weighted sizes did."""
    notes = []
    for per_size in zip(*comparisons.values(), strict=True):
        driver = per_size[0].driver
        gains = dict(zip(comparisons, (each.speedup for each in per_size), strict=True))
        before = np.dot(weights, [each.untuned_us for each in per_size])
        at_best = np.dot(weights, [each.untuned_us / each.speedup.high for each in per_size])
        if strict and before / at_best < SLOWER:
            figures = "; ".join(f"{size}: {gain}" for size, gain in gains.items())
            raise TilefarmError(
                f"under {driver} the tuned program is slower than the untuned one ({figures}), "
                "so it was not exported. To export kernels regardless, name them with --trial."
            )
        slower = ((size, gain) for size, gain in gains.items() if gain.high < SLOWER)
        notes += [f"the program is slower at {size} under {driver}: {g}" for size, g in slower]
    return notes


def _narrowest(program: Program) -> str:
    """The coarsest float type that a tuned dispatch computes in, if any."""
    nodes = (node for site in program.sites if site.dispatch for node in site.dispatch.body)
    return max({n.dtype for n in nodes if dtypes.is_float(n.dtype)}, key=roundoff, default="")
