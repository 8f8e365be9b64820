"""The Python API. The command line is built on it."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import pandas as pd

from tilefarm.codegen import codec, program
from tilefarm.codegen.iree import calls, tools
from tilefarm.errors import InputError
from tilefarm.results import tables
from tilefarm.results.store import Store
from tilefarm.tuner import plan, records, running, search, sweep_file
from tilefarm.tuner.farm import Farm, Job, LocalFarm
from tilefarm.tuner.ray_farm import RayFarm, farm_for_short_work

if TYPE_CHECKING:
    import optuna

    from tilefarm.tuner.export import Exported
    from tilefarm.tuner.rebuild import Verdict

StrPath = str | os.PathLike[str]
SweepSource = StrPath | Mapping[str, Any]


class Run:
    """A sweep's folder. Each call reads it afresh, so a run that is still going can be followed."""

    def __init__(self, folder: StrPath) -> None:
        self.folder = Path(folder)
        Store(self.folder).close()

    def __repr__(self) -> str:
        return f"tilefarm.open({str(self.folder)!r})"

    @contextlib.contextmanager
    def _store(self) -> Iterator[Store]:
        with contextlib.closing(Store(self.folder)) as store:
            yield store

    def trials(self, *, outdated: bool = False) -> pd.DataFrame:
        """One row per trial. `outdated` adds those that an edit of the sweep has left behind."""
        with self._store() as store:
            return tables.trials(store, outdated)

    def best(self) -> pd.DataFrame:
        """One row per study: its winner, and its speed-up over IREE's own kernel."""
        with self._store() as store:
            return tables.best(store)

    def skipped(self) -> pd.DataFrame:
        """The dispatches that keep IREE's kernel because they cannot be tuned, and why."""
        with self._store() as store:
            return tables.skipped(store)

    def study(
        self,
        dispatch: str | None = None,
        *,
        target: str | None = None,
        card: str | None = None,
        size: str | None = None,
    ) -> "optuna.Study":
        """One study's trials as an Optuna study, in memory. Its values are microseconds."""
        with self._store() as store:
            known = store.studies()
            found = [
                s
                for s in known
                if dispatch in (None, s.dispatch) and target in (None, s.target)
                if card in (None, s.card) and size in (None, s.size, *s.sizes)
            ]
            if len(found) != 1:
                options = (
                    f"{s.dispatch} size={s.size} target={s.target} card={s.card}"
                    for s in found or known
                )
                problem = "several studies match" if found else "no study matches; the run has"
                raise InputError("\n  ".join([f"{problem}:", *options]))
            return search.rebuild(found[0].dispatch, found[0].choices, store.trials(found[0].key))[
                0
            ]

    def show(self, trial: int, emit: Literal["llvm", "asm"] = "asm") -> str:
        """A trial's optimised LLVM IR, or its PTX, AMDGPU or host assembly."""
        if emit not in ("llvm", "asm"):
            raise InputError(f"emit should be 'llvm' or 'asm', not {emit!r}")
        with self._store() as store:
            kernel = records.kernel(store, store.trial(int(trial)))
        return kernel.llvm if emit == "llvm" else kernel.asm

    def export(
        self,
        out: StrPath,
        *,
        target: str | None = None,
        card: str | None = None,
        size: str | None = None,
        trials: Sequence[int] = (),
        address: str | None = None,
    ) -> "list[Exported]":
        """Write the winners, or the given trials, for IREE: one folder per target."""
        tools.tool("iree-compile")
        from tilefarm.tuner import export

        selection = export.Selection(target, card, size, [int(trial) for trial in trials])
        with self._store() as store, farm_for_short_work(address) as farm:
            return export.export(store, Path(out), selection, farm)


def open(folder: StrPath) -> Run:
    """Read a run, finished or not."""
    return Run(folder)


def run(
    sweep: SweepSource,
    out: StrPath | None = None,
    *,
    address: str | None = None,
    trials: int | None = None,
    progress: bool = True,
) -> Run:
    """Run a sweep, given as a YAML file or a dict, or go on with it if `out` already holds it.

    `out` is `runs/NAME` by default. `trials` replaces the sweep's `budget.trials`.
    """
    with RayFarm(address) as farm:
        return run_on(farm, sweep, out, trials, progress)


def run_on(
    farm: Farm, sweep: SweepSource, out: StrPath | None, trials: int | None, progress: bool
) -> Run:
    if trials is not None and trials < 1:
        raise InputError(f"the number of trials should be at least 1, not {trials}")
    file = _load(sweep)
    folder = Path("runs", file.name) if out is None else Path(out)
    running.run(file, folder, farm, trials, progress)
    return Run(folder)


def _load(sweep: SweepSource) -> sweep_file.SweepFile:
    file = sweep_file.load(sweep)
    try:
        search.sampler_for(file.sweep.search.sampler, 0)
    except InputError as error:
        raise file.error(("search", "sampler"), str(error)) from None
    return file


def make_plan(sweep: SweepSource, farm: Farm) -> plan.Plan:
    return plan.make(_load(sweep), farm)


def extract(sweep: SweepSource, out: StrPath, *, address: str | None = None) -> None:
    """Write the dispatches and IREE's kernels for them, as an `input` that needs no IREE."""
    with farm_for_short_work(address) as farm:
        planned = make_plan(sweep, farm)
    programs = []
    with LocalFarm() as local:
        for each in {p.flags: p for p in planned.programs.values()}.values():
            sites = []
            for site in each.sites:
                if site.dispatch and not site.baseline:
                    job = Job(
                        partial(calls.build, site, each.target, each.flags),
                        tools.COMPILE_SECONDS,
                    )
                    site = dataclasses.replace(site, baseline=local.call(job))
                sites.append(site)
            programs.append(dataclasses.replace(each, sites=tuple(sites)))
    Path(out).write_text(
        codec.dumps(program.Extract(program.FORMAT, planned.subject.source, tuple(programs)))
    )


def compile(export: StrPath, source: StrPath, out: StrPath) -> None:
    """Build `source` with one target's export, after checking that the export is for it."""
    tools.tool("iree-compile")
    from tilefarm.tuner import rebuild

    Path(out).write_bytes(rebuild.compile_with(Path(export), os.fspath(source)))


def verify(export: StrPath, source: StrPath | None = None) -> "list[Verdict]":
    """Whether each target of an export still applies, with today's IREE, to `source`.

    By default that is the file that was tuned, as it is now.
    """
    tools.tool("iree-compile")
    from tilefarm.tuner import rebuild

    return rebuild.verify(Path(export), None if source is None else os.fspath(source))
