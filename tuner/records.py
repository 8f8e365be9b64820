"""Puts the tuner's objects into a store, which knows only JSON and bytes, and gets them back."""

from dataclasses import astuple

from tilefarm.codegen import codec
from tilefarm.codegen.kernel import Kernel
from tilefarm.codegen.native import peaks
from tilefarm.codegen.program import Program
from tilefarm.errors import InputError
from tilefarm.results import store as rows
from tilefarm.results.store import Store
from tilefarm.tuner.flag_sets import Contest
from tilefarm.tuner.plan import Plan
from tilefarm.tuner.whole import Subject


def put(store: Store, value: object) -> str:
    return store.put_blob(codec.dumps(value).encode())


def put_plan(store: Store, plan: Plan) -> None:
    sweep = plan.file.sweep
    resolved = sweep.model_dump()
    if sweep.search.sampler is not None and not isinstance(sweep.search.sampler, str):
        resolved["search"]["sampler"] = type(sweep.search.sampler).__name__
    with store.transaction():
        programs = {pair: put(store, program) for pair, program in plan.programs.items()}
        for study in plan.studies:
            target, cache = study.program.target.name, "cold" if study.problem.cold else "warm"
            named = (study.key, study.site.name, study.sizes, target, study.card, cache)
            program, problem = programs[target, study.card], study.problem
            demand = astuple(peaks.demand(problem.dispatch, problem.launch, study.program.target))
            store.put(rows.Study(*named, study.weight, program, study.space.values(), *demand))
        store.put_fact("sweep", resolved)
        store.put_fact("subject", [put(store, plan.subject)])
        store.put_fact("flag_sets", {key: codec.dumps(each) for key, each in plan.contests.items()})
        store.put_fact("programs", [[*pair, digest] for pair, digest in programs.items()])
        store.put_fact("studies", [study.key for study in plan.studies])
        store.put_fact("skipped", plan.skipped)


def subject(store: Store) -> Subject:
    return codec.loads(Subject, store.blob(store.fact("subject")[0]))


def programs(store: Store) -> dict[tuple[str, str], Program]:
    """By target and card."""
    listed = store.fact("programs", [])
    return {(target, card): codec.loads(Program, store.blob(blob)) for target, card, blob in listed}


def contests(store: Store) -> dict[str, Contest]:
    return {key: codec.loads(Contest, text) for key, text in store.fact("flag_sets", {}).items()}


def kernel(store: Store, trial: rows.Trial) -> Kernel:
    if trial.kernel is None:
        raise InputError(f"trial {trial.trial} has no kernel: {trial.status}: {trial.message}")
    return codec.loads(Kernel, store.blob(trial.kernel))
