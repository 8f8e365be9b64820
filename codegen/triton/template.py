"""What the Triton templates share: warps, stages, and the options of Triton's compiler."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from tilefarm.codegen.dispatch import Dispatch, Launch
from tilefarm.codegen.domain import Config
from tilefarm.codegen.kernel import Geometry
from tilefarm.codegen.native.template import Template, is_power_of_two
from tilefarm.codegen.targets import MAX_WORKGROUP_SIZE, Target
from tilefarm.codegen.triton.source import Source

NAME = "triton"
# Our parameters under the names that Triton's compiler has for them. Zero leaves one to Triton.
_OPTIONS = {
    "warps": "num_warps",
    "stages": "num_stages",
    "max_registers": "maxnreg",
    "waves_per_eu": "waves_per_eu",
    "mfma": "matrix_instr_nonkdim",
}


@dataclass(frozen=True)
class Blocks:
    """The parameters that every template has. `block_m` counts rows."""

    warps: int
    block_m: int


Settings = TypeVar("Settings", bound=Blocks)


class TritonTemplate(Template[Settings]):
    """A template that writes Triton's language in place of LLVM's: `emit` receives a `Source`."""

    cost = 2.0

    def __init__(self, dispatch: Dispatch, target: Target) -> None:
        super().__init__(dispatch, target)
        self._tunables = {k: v for k, v in self._tunables.items() if k in _OPTIONS}

    def threads(self, s: Settings) -> int:
        return s.warps * self.target.subgroup_size

    def fits(self, config: Config) -> bool:
        s = self.read(config)
        sizes = [int(n) for name, n in config.items() if name.startswith(("block_", "warps"))]
        return (
            all(map(is_power_of_two, sizes))
            and self.threads(s) <= MAX_WORKGROUP_SIZE
            and int(config.get("max_registers", 0)) <= self.target.thread_registers(self.threads(s))
            and config.get("mfma", 16) in (16, 32)
            and self.legal(s)
        )

    def features(self, config: Config, launch: Launch) -> Mapping[str, float]:
        found = dict(super().features(config, launch))
        found["points per thread"] /= self.threads(self.read(config))
        return found

    def geometry(self, s: Settings) -> Geometry:
        return replace(super().geometry(s), workgroup_size=(self.threads(s), 1, 1))

    def options(self, config: Config) -> dict[str, Any]:
        """What Triton's compiler is told of a config."""
        return {option: config[name] for name, option in _OPTIONS.items() if config.get(name)}

    def source(self, s: Settings) -> str:
        """The kernel, as a Python module."""
        self.emit(source := Source(self.dispatch, self.target), s)
        return str(source)
