"""Finds the function that gives the right outputs of a user's kernel. It is not run here."""

import ast
from collections.abc import Iterable

from tilefarm.codegen.source import includes
from tilefarm.errors import InputError, suggest
from tilefarm.tuner.sweep.loader import SweepFile
from tilefarm.workers.checking.user_case import Script


def script(file: SweepFile, given: str, names: Iterable[str]) -> Script:
    """Find the user's reference function, and check that its parameters can be given.

    `given` is FILE:FUNCTION. `names` is what the function may take.
    """
    path, _, function = given.rpartition(":")
    with file.blamed(("kernel", "reference")):
        if not path or not function.isidentifier():
            raise InputError(f"should be FILE.py:FUNCTION, not {given!r}")
        text = includes.read(file.resolve(path))
        try:
            tree = ast.parse(text)
        except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
            line = getattr(error, "lineno", None) or 1
            raise InputError(f"{path}:{line}: {getattr(error, 'msg', error)}") from None
        defined = {node.name: node.args for node in tree.body if isinstance(node, ast.FunctionDef)}
        if function not in defined:
            raise InputError(f"{path} defines no {function}. {suggest(function, defined)}")
        taken, options = defined[function].args, list(names)
        for each in taken[: len(taken) - len(defined[function].defaults)]:
            if each.arg not in options:
                hint = suggest(each.arg, options)
                raise InputError(f"{function} takes {each.arg}, which is no argument. {hint}")
    return Script(path, text, function)
