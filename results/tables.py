"""A store as pandas tables."""

import dataclasses
from collections import defaultdict
from typing import Any

import pandas as pd

from tilefarm.results import roofline
from tilefarm.results.store import Final, Store, Study, Trial

_STUDY = ["dispatch", "size", "target", "card"]
_RESOURCES = ["registers", "shared_bytes", "spill_bytes"]
_COUNTERS = ["fetched_per_byte", "bank_conflicts"]
_ROOFLINE = ["gb_per_s", "tflop_per_s", "roofline", "bound"]
_TRIAL = ["device", "generator", "baseline", "status", "time_us", "message", "stopped_early"]
_FINAL = ["time_us", "baseline_us", "speedup", "speedup_low", "speedup_high"]


def _named(study: Study) -> dict[str, Any]:
    return {name: getattr(study, name) for name in _STUDY}


def trials(store: Store, outdated: bool = False) -> pd.DataFrame:
    found = store.trials()
    studies = {study.key: study for study in store.studies(outdated)}
    found = [trial for trial in found if trial.study in studies]
    rows = [
        {"trial": trial.trial, **_named(studies[trial.study]), "cache": studies[trial.study].cache}
        | {name: getattr(trial, name) for name in [*_TRIAL, "finished"]}
        | {"samples": len(trial.samples_us), **trial.resources}
        for trial in found
    ]
    columns = ["trial", *_STUDY, *_TRIAL, "samples", "cache", *_RESOURCES, *_COUNTERS, "finished"]
    kinds = {"trial": int, "baseline": bool, "stopped_early": bool, "time_us": float}
    kinds |= dict.fromkeys(_COUNTERS, float)
    table = pd.DataFrame(rows, columns=columns).astype(kinds | dict.fromkeys(_RESOURCES, "Int64"))
    table["finished"] = pd.to_datetime(table["finished"], unit="s", utc=True).dt.floor("ms")
    for name in dict.fromkeys(name for trial in found for name in trial.config):
        # A nullable type keeps integers whole beside the baseline's empty cell.
        table[f"param_{name}"] = pd.array([trial.config.get(name) for trial in found])
    return table


def best(store: Store) -> pd.DataFrame:
    by_study = defaultdict(list)
    for trial in store.trials():
        by_study[trial.study].append(trial)
    rows, limits = [], store.fact("limits", {})
    for study in store.studies():
        final = store.final(study.key)
        rates = _roofline(study, final.time_us, limits.get(study.card)) if final else {}
        rows.append(_named(study) | _outcome(by_study[study.key], final) | rates)
    columns = [
        *_STUDY,
        "trial",
        *_FINAL,
        "verdict",
        *_ROOFLINE,
        "trials",
        "leader",
        "leader_us",
        "note",
    ]
    kinds = dict.fromkeys([*_FINAL, *_ROOFLINE[:3], "leader_us"], "float") | {
        "trial": "Int64",
        "leader": "Int64",
    }
    return pd.DataFrame(rows, columns=columns).astype(kinds)


def _roofline(study: Study, time_us: float, limits: dict[str, float] | None) -> dict[str, Any]:
    seconds = max(time_us, 1e-3) / 1e6
    rates = {"gb_per_s": study.bytes / seconds / 1e9, "tflop_per_s": study.flops / seconds / 1e12}
    if not limits:
        return rates
    floor_us, bound = roofline.floor_us(study, limits)
    return {**rates, "roofline": floor_us / 1e6 / seconds, "bound": bound}


def _outcome(found: list[Trial], final: Final | None) -> dict[str, Any]:
    baseline = next((trial for trial in found if trial.baseline), None)
    timed = [(trial.time_us, trial.trial) for trial in found if trial.time_us is not None]
    leader_us, leader = min(timed, default=(None, None))
    row = {"trials": len(found), "leader": leader, "leader_us": leader_us, "note": ""}
    if final:
        return row | dataclasses.asdict(final)
    if baseline and baseline.status == "untimed":
        note = "no device: compiled and emulated only"
    elif baseline and baseline.status != "ok":
        note = f"IREE's own kernel: {baseline.status}: {baseline.message}"
    else:
        note = "the finalists have not been timed; run the sweep again to finish"
    return row | {"trial": baseline and baseline.trial, "verdict": "untimed", "note": note}


def skipped(store: Store) -> pd.DataFrame:
    return pd.DataFrame(store.fact("skipped", []), columns=["dispatch", "target", "reason"])
