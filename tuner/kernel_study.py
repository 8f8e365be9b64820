"""The study of a user's own kernel. Each size is compiled for and won by itself."""

import hashlib
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import tilefarm
from tilefarm.codegen import codec, source
from tilefarm.codegen.kernel import Kernel
from tilefarm.codegen.source import formula
from tilefarm.codegen.source.recipe import Recipe
from tilefarm.codegen.space import Config, key_of
from tilefarm.errors import InputError
from tilefarm.tuner.study import Study
from tilefarm.workers.arguments import KernelProblem

TIMES = {"time_us": 1, "time_ms": 1e-3, "time_s": 1e-6}  # what a metric may use


@dataclass(kw_only=True, eq=False)
class KernelStudy(Study):
    problem: KernelProblem
    recipe: Recipe
    compiler: str  # its version
    names: dict[str, float]  # the sizes and the scalar arguments
    formulas: Mapping[str, str] = field(default_factory=dict)  # of the metrics
    work: tuple[float, float] = (0, 0)  # bytes and operations
    rival: Recipe | None = None  # the baseline, if it is another source

    @cached_property
    def key(self) -> str:
        digested = [
            replace(argument, npy=hashlib.sha256(argument.npy).digest())
            for argument in self.problem.arguments or ()
        ]
        problem = replace(self.problem, arguments=tuple(digested))
        # The baseline is what every other trial is held against, so it belongs to the study.
        baseline = [self.rival, key_of(self.baseline_config)]
        versions = [tilefarm.__version__, self.compiler]
        return codec.fingerprint(
            [problem, self.recipe, baseline, self.target.name, self.card, versions]
        )

    @property
    def origin(self) -> Recipe:
        return self.recipe

    @property
    def needs_oracle(self) -> bool:
        return self.problem.reference is None

    def generator(self, config: Config) -> str:
        return source.NAME

    def _recipe(self, config: Config) -> Recipe:
        return self.rival if self.rival and not config else self.recipe

    def builder(self, config: Config) -> Callable[[], Kernel]:
        return partial(source.build, self._recipe(config), self.target, config, self.names)

    def built_from(self, config: Config) -> str:
        built = [self._recipe(config), self.target, self.compiler, self.names]
        return codec.fingerprint([built, key_of(config)])

    def demand(self) -> tuple[float, float, str]:
        return *self.work, "vector"

    def metrics(self, config: Config, time_us: float) -> dict[str, float]:
        """A metric that has no value for this config is left out."""
        names = {**self.names, **config, **{name: time_us * n for name, n in TIMES.items()}}
        found = {}
        for name, text in self.formulas.items():
            try:
                if math.isfinite(value := float(formula.parse(text)(names))):
                    found[name] = value
            except (InputError, KeyError, ValueError):
                continue
        return found
