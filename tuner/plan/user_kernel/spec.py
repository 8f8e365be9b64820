"""From a sweep's `kernel:` or `baseline:` section to a recipe that a compiler can take."""

import shlex
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from tilefarm.codegen import source
from tilefarm.codegen.domain import Setting
from tilefarm.codegen.source import formula, includes
from tilefarm.codegen.source.formula import Formula
from tilefarm.codegen.source.recipe import File, Parameter, Recipe
from tilefarm.errors import InputError, suggest
from tilefarm.tuner.plan.user_kernel.arguments import Setup
from tilefarm.tuner.plan.user_kernel.expressions import known
from tilefarm.tuner.sweep.loader import SweepFile
from tilefarm.tuner.sweep.schema import Code
from tilefarm.workers.checking.user_case import Argument, Reference

_LAUNCH = ("workgroup_size", "workgroup_count", "shared_bytes")


@dataclass
class UserKernel:
    """A user's kernel, read and checked as far as that needs no device and no compiler."""

    recipe: Recipe
    setups: list[Setup]
    values: dict[str, list[Setting]]
    reference: Reference | None = None
    rival: Recipe | None = None
    notes: list[str] = field(default_factory=list)


def parameters_of(arguments: Sequence[Argument] | None) -> tuple[Parameter, ...] | None:
    """What a kernel's function must take, to be given these arguments."""
    if arguments is None:
        return None
    return tuple(Parameter(each.name, each.dtype, each.shape is not None) for each in arguments)


def _folders(file: SweepFile, options: Sequence[str]) -> tuple[list[Path], list[str]]:
    """The folders that `-I` names beside the sweep, whose headers travel; and the other options."""
    folders, rest, words = [], [], iter(options)
    for option in words:
        name = next(words, "") if option == "-I" else option.removeprefix("-I").strip()
        if not option.startswith("-I"):
            rest.append(option)
        elif "${" in name or Path(name).is_absolute():
            rest.append(f"-I{name}")
        elif file.resolve(name).is_dir():
            folders.append(file.resolve(name))
        else:
            raise InputError(f"there is no folder {file.resolve(name)}")
    return folders, rest


def _name(code: Code, language: source.Language, text: str) -> str:
    """The kernel's name: the one that the sweep gives, or else the only one in its IR or PTX."""
    if (names := language.kernels(text)) is None:
        if not code.name:
            raise InputError("this key is required: the kernel's name in its source")
        return code.name
    if code.name in names or (code.name and "${" in code.name + "".join(names)):
        return str(code.name)
    if not names:
        raise InputError(f"{code.source} holds no kernel")
    if code.name or len(names) > 1:
        raise InputError(f"should name a kernel of {code.source}. {suggest(code.name, names)}")
    return names[0]


def read(file: SweepFile, key: str, code: Code) -> Recipe:
    """The recipe of the section `key`, with its files read. It has no parameters yet."""
    with file.blamed((key, "options")):
        folders, options = _folders(file, code.options)
        shlex.split(" ".join(formula.without_slots(option) for option in options))
    with file.blamed((key, "source")):
        path = file.resolve(code.source)
        first = File(path.name, includes.read(path))
        if b"\0" in first.data:
            raise InputError(f"{path} is not text in UTF-8")
        if not (language := code.language or source.language_of(first)):
            raise InputError(f"cannot tell the language of {path.name}: set `{key}.language`")
        reader = source.LANGUAGES.require(language)
        files, searched = includes.gather(path, folders) if reader.preprocessed else ((first,), ())
    with file.blamed((key, "name")):
        name = _name(code, reader, first.text)
    size, count = tuple(map(str, code.workgroup_size)), tuple(map(str, code.workgroup_count))
    size = size or tuple(map(str, reader.declared_size(first.text, name)))
    compiled = (searched, tuple(options), code.compiler or "")
    recipe = Recipe(language, name, files, None, *compiled, size, count, str(code.shared_bytes))
    for each in _LAUNCH:
        if getattr(code, each) and source.kinds(recipe) == ("cpu",):
            raise file.error((key, each), "is for GPUs: on a CPU the function is called once")
    return recipe


def taking(
    file: SweepFile, key: str, recipe: Recipe, arguments: Sequence[Argument] | None
) -> Recipe:
    """The recipe of a kernel that is launched with these arguments."""
    launched_on_gpu = arguments is not None and source.kinds(recipe) != ("cpu",)
    for name in _LAUNCH:
        if launched_on_gpu and not getattr(recipe, name):
            raise file.error((key, name), "this key is required for a GPU kernel")
    return replace(recipe, parameters=parameters_of(arguments))


def formulas(file: SweepFile, key: str, recipe: Recipe, names: Iterable[str]) -> list[Formula]:
    """Every expression in the recipe, once each is found to use only `names`."""
    templates = {"name": [recipe.name], "options": recipe.options}
    templates["source"] = [recipe.files[0].text] if source.language(recipe).templated else []
    launch = (recipe.workgroup_size, recipe.workgroup_count, [recipe.shared_bytes])
    found, options = [], list(names)
    for place, texts in [*templates.items(), *zip(_LAUNCH, launch, strict=True)]:
        with file.blamed((key, place)):
            parsed = [formula.parse(text) for text in texts if place in _LAUNCH]
            parsed += [slot for text in texts for slot in formula.slots(text)]
        known(file, (key, place), parsed, options)
        found += parsed
    return found
