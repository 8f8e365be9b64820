"""The `source` generator: a user's own kernel, with parameters. One module compiles each language.

Each has `build(unit)`, and `version(recipe)`, which says what to install if a compiler is missing.
"""

import importlib
import re
from pathlib import PurePath
from types import ModuleType

from tilefarm.codegen.domain import Config
from tilefarm.codegen.kernel import Kernel
from tilefarm.codegen.source.formula import Names
from tilefarm.codegen.source.recipe import File, Recipe, Unit
from tilefarm.codegen.targets import Target

NAME = "source"
PREPROCESSED = ("c", "c++", "cuda", "hip")  # Their parameters are macros.
EMULATED = ("llvm", "dataflow", "iree")  # Their kernels have LLVM IR.
_MODULES = {
    "c": "source.c",
    "c++": "source.c",
    "cuda": "source.nvrtc",
    "hip": "source.hiprtc",
    "llvm": "source.llvm_ir",
    "ptx": "source.ptx",
    "dataflow": "dataflow.lowering",
    "iree": "source.iree_dump",
}
ENDINGS = {".c": "c", ".cc": "c++", ".cpp": "c++", ".cxx": "c++", ".cu": "cuda", ".cuh": "cuda"}
ENDINGS |= {".hip": "hip", ".ll": "llvm", ".ptx": "ptx"}
_MARKS = {
    "dataflow": r'"dataflow\.graph"',
    "llvm": r"^[ \t]*define [^@\n]*@",
    "ptx": r"^[ \t]*(\.\w+ +)?\.entry\s",
}
_KINDS = {"c": "cpu", "c++": "cpu", "cuda": "cuda", "ptx": "cuda", "iree": "cuda", "hip": "hip"}


def compiler(language: str) -> ModuleType:
    return importlib.import_module(f"tilefarm.codegen.{_MODULES[language]}")


def language_of(file: File) -> str | None:
    """By its ending or, for a compiler's dump, by its text."""
    marked = (language for language, mark in _MARKS.items() if re.search(mark, file.text, re.M))
    return ENDINGS.get(PurePath(file.path).suffix.lower()) or next(marked, None)


def kinds(recipe: Recipe) -> tuple[str, ...]:
    """The kinds of target that it can be compiled for."""
    if recipe.language == "llvm":
        return (compiler("llvm").kind_of(recipe.files[0].text),)
    return (_KINDS[recipe.language],) if recipe.language in _KINDS else ("cuda", "hip", "cpu")


def version(recipe: Recipe) -> str:
    return str(compiler(recipe.language).version(recipe))


def repairs_to(unit: Unit) -> list[str]:
    """What is done to the source before it is compiled."""
    module = compiler(unit.recipe.language)
    return module.repair(unit) if hasattr(module, "repair") else []


def build(recipe: Recipe, target: Target, config: Config, sizes: Names) -> Kernel:
    kernel: Kernel = compiler(recipe.language).build(Unit(recipe, target, config, sizes))
    return kernel
