"""What a package needs to add a generator, a template, a language or a device to tilefarm.

docs/extending.md shows how. The `check_` functions are the contracts, to call from its tests.
"""

from tilefarm.codegen.dispatch import Dispatch, Launch
from tilefarm.codegen.domain import Choices, Config, Domain
from tilefarm.codegen.expr import Expr
from tilefarm.codegen.generators import GENERATORS, Convention, Generator
from tilefarm.codegen.kernel import CompileError, Geometry, Kernel
from tilefarm.codegen.llvm.builder import Builder
from tilefarm.codegen.native import TEMPLATES
from tilefarm.codegen.native.body import Body
from tilefarm.codegen.native.template import Template
from tilefarm.codegen.native.tiling import origins, span
from tilefarm.codegen.program import Program, Site
from tilefarm.codegen.source import LANGUAGES, Language, build_as
from tilefarm.codegen.source.recipe import Recipe, Unit
from tilefarm.codegen.space import Family
from tilefarm.codegen.targets import Target
from tilefarm.extend.contracts import (
    ContractError,
    check_backend,
    check_generator,
    check_language,
    check_template,
)
from tilefarm.registry import PluginError
from tilefarm.workers.checking.case import Case
from tilefarm.workers.devices.base import (
    BACKENDS,
    Backend,
    Bindings,
    Device,
    DeviceError,
    DeviceInfo,
    LaunchRefused,
    Loaded,
)
from tilefarm.workers.devices.driver import Driver
from tilefarm.workers.devices.gpu import Gpu

__all__ = [
    "BACKENDS",
    "GENERATORS",
    "LANGUAGES",
    "TEMPLATES",
    "Backend",
    "Bindings",
    "Body",
    "Builder",
    "Case",
    "Choices",
    "CompileError",
    "Config",
    "ContractError",
    "Convention",
    "Device",
    "DeviceError",
    "DeviceInfo",
    "Dispatch",
    "Domain",
    "Driver",
    "Expr",
    "Family",
    "Generator",
    "Geometry",
    "Gpu",
    "Kernel",
    "Language",
    "Launch",
    "LaunchRefused",
    "Loaded",
    "PluginError",
    "Program",
    "Recipe",
    "Site",
    "Target",
    "Template",
    "Unit",
    "build_as",
    "check_backend",
    "check_generator",
    "check_language",
    "check_template",
    "origins",
    "span",
]
