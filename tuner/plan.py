"""From a sweep to its studies: one for each dispatch, size and card."""

import fnmatch
import importlib.metadata
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import astuple, dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path

import tilefarm
from tilefarm.codegen import codec, generators, targets
from tilefarm.codegen.dispatch import Launch
from tilefarm.codegen.expr import Unsupported
from tilefarm.codegen.iree import calls, tools
from tilefarm.codegen.kernel import Kernel
from tilefarm.codegen.native import peaks
from tilefarm.codegen.program import Program, Site
from tilefarm.codegen.source import iree_dump
from tilefarm.codegen.source import kinds as kinds_of
from tilefarm.codegen.source.recipe import File
from tilefarm.codegen.space import Config, Family, Space, key_of
from tilefarm.codegen.targets import Target
from tilefarm.errors import InputError, TilefarmError
from tilefarm.tuner import dump_plan, flag_sets, kernel_plan, rival, sizes, source
from tilefarm.tuner.farm import Farm, Job, LocalFarm
from tilefarm.tuner.flag_sets import Contest
from tilefarm.tuner.kernel_arguments import tolerance_of
from tilefarm.tuner.kernel_recipe import Own
from tilefarm.tuner.progress import duration
from tilefarm.tuner.rival import Rival
from tilefarm.tuner.source import Source
from tilefarm.tuner.study import EMULATOR, Study
from tilefarm.tuner.sweep_file import SweepFile, suggest
from tilefarm.tuner.whole import Runner, Subject
from tilefarm.workers import case
from tilefarm.workers.device import KINDS, DeviceInfo
from tilefarm.workers.jobs import Problem


@dataclass(kw_only=True, eq=False)
class DispatchStudy(Study):
    program: Program
    site: Site
    families: list[Family]  # before the sweep's `space` chose among them
    rival: Rival | None = None  # the sweep's `baseline`, in place of IREE's kernel

    @cached_property
    def _built(self) -> list[object]:
        versions = [tilefarm.__version__, importlib.metadata.version("llvmlite")]
        return [self.site.source, self.program.flags, self.program.iree_version, *versions]

    def _rival(self, config: Config) -> Rival | None:
        return None if config else self.rival

    @cached_property
    def key(self) -> str:
        return codec.fingerprint(
            [self.problem, self.card, self._built, *filter(None, [self.rival])]
        )

    @property
    def group(self) -> Hashable:
        return self.name, self.program.flags, self.card

    @property
    def origin(self) -> Program:
        return self.program

    @property
    def needs_oracle(self) -> bool:
        return bool(self.problem.dispatch.opaque_outputs)

    def generator(self, config: Config) -> str:
        return "source" if self._rival(config) else generators.name_of(config)

    def builder(self, config: Config) -> Callable[[], Kernel]:
        return self._rival(config) or generators.builder(self.site, self.program, config)

    @cached_property
    def _content(self) -> str:
        return codec.fingerprint([self.site.dispatch, self.target, self._built])

    def built_from(self, config: Config) -> str:
        return codec.fingerprint([self._content, self._rival(config) or key_of(config)])

    def prebuilt(self, config: Config) -> Kernel | None:
        return None if config or self.rival else self.site.baseline

    def demand(self) -> tuple[float, float, str]:
        return astuple(peaks.demand(self.problem.dispatch, self.problem.launch, self.target))


@dataclass
class Plan:
    file: SweepFile
    subject: Subject | None  # the program, where there is one
    extracted: bool
    devices: list[DeviceInfo]
    programs: dict[tuple[str, str], Program]  # by target and card
    contests: dict[str, Contest]  # by a hash of all that their outcome depends on
    notes: list[str]
    studies: list[Study] = field(default_factory=list)
    skipped: list[tuple[str, str, str]] = field(default_factory=list)  # dispatch, target, reason


def make(file: SweepFile, farm: Farm, earlier: Mapping[str, Contest] | None = None) -> Plan:
    """`earlier` holds the contests of flag sets that this run has held. They are not held again."""
    sweep = file.sweep
    if sweep.kernel:
        return _of_own(file, kernel_plan.read(file), farm)
    with LocalFarm() as local:  # The input, and any file that a flag names, are on this machine.
        loaded = source.load(file, local)
        if iree_dump.is_dump(loaded.mlir):
            dumped = File(Path(loaded.name).name, loaded.mlir)
            return _of_own(file, dump_plan.read(file, dumped, local), farm)
        kinds = {name.partition(":")[0] for name in sweep.targets} or set(KINDS)
        devices, extracted = farm.discover(sorted(kinds)), loaded.extracted
        cards = _cards(sweep.targets or _default_targets(devices, extracted), devices)
        if extracted:
            found = _choose(file, cards, extracted)
        else:
            found = [_import(file, loaded, target, [], local) for target, _ in cards]
        settled, notes = list(loaded.sizes), list[str]()
        if not settled:
            settled, notes = sizes.resolve(file, found[0].arguments)
        subject = Subject(
            loaded.name, loaded.mlir, tuple(settled), loaded.shapes, source.parameters(file)
        )
        plan = Plan(file, subject, bool(extracted), devices, {}, {}, [])
        for (target, card), program in zip(cards, found, strict=True):
            if card == EMULATOR:
                plan.notes.append(
                    f"{target.name} has no device: its kernels are compiled and emulated, not timed"
                )
            elif sweep.flag_sets:
                others = [
                    _import(file, loaded, target, flags, local)
                    for flags in sweep.flag_sets
                    if flags
                ]
                runner = Runner(subject, program, local, farm, card)
                program = _most_promising(plan, runner, [program, *others], earlier or {})
            plan.programs[target.name, card] = program
    plan.notes += notes
    programs, found = plan.programs, list(plan.programs.values())
    selected = _selected(file, {site.name for program in found for site in program.sites})
    for (name, card), program in programs.items():
        for site in program.sites:
            try:
                if site.name not in selected:
                    raise Unsupported("the sweep's `include` or `exclude` leaves it out")
                plan.studies += _studies(file, subject, plan.extracted, program, site, card)
            except Unsupported as reason:
                plan.skipped.append((site.name, name, str(reason)))
    _check_space(plan)
    if sweep.baseline:
        studies = [study for study in plan.studies if isinstance(study, DispatchStudy)]
        plan.notes += rival.install(file, studies, farm)
    return plan


def _of_own(file: SweepFile, own: Own, farm: Farm) -> Plan:
    wanted = {name.partition(":")[0] for name in file.sweep.targets} or kinds_of(own.recipe)
    devices = farm.discover(sorted(wanted))
    cards = _cards(kernel_plan.targets(file, own.recipe, devices), devices)
    studies = kernel_plan.studies(file, own, cards, farm)
    return Plan(file, None, False, devices, {}, {}, own.notes, [*studies])


def _default_targets(devices: Sequence[DeviceInfo], extracted: Sequence[Program]) -> list[str]:
    if extracted:
        return [program.target.name for program in extracted]
    return [device.target.name for device in devices if device.target.is_gpu] or ["cpu"]


def _cards(names: Sequence[str], devices: Sequence[DeviceInfo]) -> list[tuple[Target, str]]:
    cards = []
    for name in dict.fromkeys(names):
        found = {device.card: device.target for device in devices if device.target.name == name}
        if name == "cpu" and not found:
            raise TilefarmError("no worker could describe its CPU; `tilefarm devices` says why")
        cards += [(t, card) for card, t in (found or {EMULATOR: targets.gpu(name)}).items()]
    return cards


def _import(
    file: SweepFile, loaded: Source, target: Target, flags: Sequence[str], local: Farm
) -> Program:
    sweep = file.sweep
    read = partial(calls.extract, loaded.mlir, str(file.resolve(str(sweep.input))), sweep.function)
    program: Program = local.call(
        Job(partial(read, target, [*sweep.flags, *flags]), tools.COMPILE_SECONDS)
    )
    return program


def _most_promising(
    plan: Plan, runner: Runner, programs: Sequence[Program], earlier: Mapping[str, Contest]
) -> Program:
    facts = [(program.flags, program.hashes, program.iree_version) for program in programs]
    key = codec.fingerprint([facts, runner.card, runner.subject.sizes])
    contest = plan.contests[key] = earlier.get(key) or flag_sets.hold(runner, programs)
    for position, time_us in enumerate(contest.untuned_us):
        mark = "; tuning with these" * (position == contest.chosen)
        plan.notes.append(
            f"{runner.card}, untuned, with {contest.label(position)}: {duration(time_us)}{mark}"
        )
    return programs[contest.chosen]


def _selected(file: SweepFile, names: set[str]) -> set[str]:
    """The dispatches that `include` and `exclude` leave."""

    def matching(key: str) -> set[str]:
        found = set()
        for position, pattern in enumerate(getattr(file.sweep, key)):
            if not (matches := fnmatch.filter(names, f"*{pattern}*")):
                hint = "`tilefarm check` lists their names"
                raise file.error((key, position), f"no dispatch matches {pattern!r}; {hint}")
            found.update(matches)
        return found

    return (matching("include") or names) - matching("exclude")


def _choose(
    file: SweepFile, cards: Sequence[tuple[Target, str]], extracted: Sequence[Program]
) -> list[Program]:
    for key in ("flags", "flag_sets", "function"):
        if getattr(file.sweep, key):
            raise file.error((key,), "was settled when the dispatches were extracted")
    available = {(program.target.kind, program.target.chip): program for program in extracted}
    for target, _ in cards:
        if (target.kind, target.chip) not in available:
            held = ", ".join(":".join(pair) for pair in available)
            wanted = f"{target.kind}:{target.chip}"
            raise file.error(("input",), f"was extracted for {held}, and not for {wanted}")
    return [available[target.kind, target.chip] for target, _ in cards]


def _studies(
    file: SweepFile, subject: Subject, extracted: bool, program: Program, site: Site, card: str
) -> list[Study]:
    # With no device, nothing can check IREE's kernels; an extracted file may be where IREE is not.
    with_iree = card != EMULATOR and not extracted
    families = generators.families(site, program, with_iree, file.sweep.space)
    if site.dispatch is None or not families:
        raise Unsupported(site.reason)
    dispatch, sweep, target = site.dispatch, file.sweep, program.target
    cold, tolerance = sweep.timing.is_cold(target), tolerance_of(file)
    if sweep.timing.cache:
        dispatch = replace(dispatch, streamed=())
    studies: dict[Launch, Study] = {}
    for size in subject.sizes:
        # A dispatch that is launched from several places is tuned for its largest launch.
        launches = [call.launch(size.leaves()) for call in site.calls]
        launch = max(launches, key=partial(case.footprint, dispatch))
        if (need := case.footprint(dispatch, launch)) > case.MAX_BYTES:
            limit = f"the limit is {case.MAX_BYTES >> 30} GiB"
            message = f"at {size.label}, {site.name} needs {need / 2**30:.1f} GiB; {limit}"
            raise file.error(("sizes",), message)
        if launch not in studies:
            try:
                space = Space(families, launch, sweep.space)
            except InputError as error:
                raise file.error(("space", str(error).split()[0]), str(error)) from None
            problem = Problem(dispatch, launch, cold, tolerance)
            studies[launch] = DispatchStudy(
                name=site.name,
                target=target,
                card=card,
                problem=problem,
                space=space,
                launches=len(site.calls),
                program=program,
                site=site,
                families=families,
            )
        studies[launch].sizes.append(size.label)
        studies[launch].weight += size.weight
    return list(studies.values())


def _check_space(plan: Plan) -> None:
    studies = (study for study in plan.studies if isinstance(study, DispatchStudy))
    families = [family for study in studies for family in study.families]
    known = {"template", *(name for family in families for name in family.choices())}
    for name, values in plan.file.sweep.space.items() if families else ():
        if name not in known:
            hint = suggest(name, sorted(known))
            raise plan.file.error(("space", name), f"no kernel here has this parameter. {hint}")
        names = sorted({family.name for family in families})
        if name == "template" and (odd := [value for value in values if value not in names]):
            raise plan.file.error(
                ("space", name), f"no template {odd[0]!r}. {suggest(odd[0], names)}"
            )
