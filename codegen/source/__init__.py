"""The `source` generator: a user's own kernel, with parameters, in any of the languages."""

import importlib
import re
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from pathlib import PurePath
from types import ModuleType

from tilefarm.codegen.domain import Config
from tilefarm.codegen.kernel import Kernel
from tilefarm.codegen.source.formula import Names
from tilefarm.codegen.source.recipe import File, Recipe, Unit
from tilefarm.codegen.targets import Target
from tilefarm.registry import Registry

NAME = "source"


class Language(ABC):
    """A language of users' kernels, and its compiler. `version` and `build` run in a worker."""

    endings: tuple[str, ...] = ()  # of its files, in lower case
    mark = ""  # a regular expression that finds it in a file with some other ending
    target_kinds: tuple[str, ...] = ("cuda", "hip", "cpu")  # The last is the default.
    preprocessed = False  # Its parameters are macros, and the files that it includes travel too.
    templated = False  # Its text may hold `${...}`, which `Unit.filled` fills in.
    emulated = False  # Its kernels have LLVM IR, so the emulator can check them.

    @abstractmethod
    def version(self, recipe: Recipe) -> str:
        """The compiler's name and version. If it is missing, the error says what to install."""

    @abstractmethod
    def build(self, unit: Unit) -> Kernel:
        """Compile one config at one size. Raises CompileError."""

    def kinds(self, recipe: Recipe) -> tuple[str, ...]:
        """The kinds of target that this kernel can be compiled for."""
        return self.target_kinds

    def kernels(self, text: str) -> list[str] | None:
        """The names of the kernels in a file. With None, the sweep must give the name."""
        return None

    def declared_size(self, text: str, name: str) -> tuple[int, ...]:
        """The workgroup size that a kernel's text prescribes. Empty if it prescribes none."""
        return ()

    def repair(self, unit: Unit) -> list[str]:
        """What `build` does to the source before it compiles it, in words for the user."""
        return []


@dataclass(frozen=True)
class _Builtin(Language):
    """One of our languages. Its module loads a compiler, so it is imported on first use."""

    module: str
    target_kinds: tuple[str, ...] = Language.target_kinds
    endings: tuple[str, ...] = ()
    mark: str = ""
    preprocessed: bool = False
    templated: bool = False
    emulated: bool = False

    @property
    def compiler(self) -> ModuleType:
        return importlib.import_module(f"tilefarm.codegen.{self.module}")

    def version(self, recipe: Recipe) -> str:
        return str(self.compiler.version(recipe))

    def build(self, unit: Unit) -> Kernel:
        kernel: Kernel = self.compiler.build(unit)
        return kernel

    def kernels(self, text: str) -> list[str] | None:
        return None if self.preprocessed else list(self.compiler.kernels(text))

    def declared_size(self, text: str, name: str) -> tuple[int, ...]:
        return tuple(self.compiler.declared_size(text, name)) if self.templated else ()

    def repair(self, unit: Unit) -> list[str]:
        return self.compiler.repair(unit) if hasattr(self.compiler, "repair") else []


class _Llvm(_Builtin):
    """LLVM IR, whose text says which kind of target it is for."""

    def kinds(self, recipe: Recipe) -> tuple[str, ...]:
        return (self.compiler.kind_of(recipe.files[0].text),)


_DEFINITION, _ENTRY = r"^[ \t]*define [^@\n]*@", r"^[ \t]*(\.\w+ +)?\.entry\s"
_BUILTIN = {
    "c": _Builtin("source.c", ("cpu",), (".c",), preprocessed=True),
    "c++": _Builtin("source.c", ("cpu",), (".cc", ".cpp", ".cxx"), preprocessed=True),
    "cuda": _Builtin("source.nvrtc", ("cuda",), (".cu", ".cuh"), preprocessed=True),
    "hip": _Builtin("source.hiprtc", ("hip",), (".hip",), preprocessed=True),
    "dataflow": _Builtin("dataflow.lowering", mark=r'"dataflow\.graph"', emulated=True),
    "llvm": _Llvm("source.llvm_ir", (), (".ll",), _DEFINITION, templated=True, emulated=True),
    "ptx": _Builtin("source.ptx", ("cuda",), (".ptx",), _ENTRY, templated=True),
    "iree": _Builtin("source.iree_dump", ("cuda",), emulated=True),
}
LANGUAGES = Registry[Language]("tilefarm.languages", Language, _BUILTIN)

# Of our own languages alone.
ENDINGS = {ending: name for name, each in _BUILTIN.items() for ending in each.endings}


def compiler(language: str) -> ModuleType:
    """The module that compiles one of our own languages."""
    return _BUILTIN[language].compiler


def language_of(file: File) -> str | None:
    """A file's language, by its ending or, for a compiler's dump, by its text."""
    ending = PurePath(file.path).suffix.lower()
    named = (name for name, each in LANGUAGES.items() if ending in each.endings)
    marked = (
        name
        for name, each in LANGUAGES.items()
        if each.mark and re.search(each.mark, file.text, re.M)
    )
    return next(named, None) or next(marked, None)


def language(recipe: Recipe) -> Language:
    """The language that a recipe is written in. Raises PluginError if this machine lacks it."""
    return LANGUAGES.require(recipe.language)


def kinds(recipe: Recipe) -> tuple[str, ...]:
    """The kinds of target that it can be compiled for."""
    return language(recipe).kinds(recipe)


def version(recipe: Recipe) -> str:
    """That of its compiler, and of the plug-in that drives the compiler."""
    parts = (language(recipe).version(recipe), LANGUAGES.provider(recipe.language))
    return ", ".join(filter(None, parts))


def repairs_to(unit: Unit) -> list[str]:
    """What is done to the source before it is compiled."""
    return language(unit.recipe).repair(unit)


def build(recipe: Recipe, target: Target, config: Config, sizes: Names) -> Kernel:
    return language(recipe).build(Unit(recipe, target, config, sizes))


def build_as(name: str, text: str, unit: Unit) -> Kernel:
    """Compile `text`, which is the unit's source translated into the language `name`."""
    first, *included = unit.recipe.files
    files = (File(first.path, text.encode()), *included)
    recipe = replace(unit.recipe, language=name, files=files)
    return build(recipe, unit.target, unit.config, unit.names)
