"""Imports point one way. See docs/architecture.md."""

import ast

import pytest
import support

ALLOWED = {
    "codegen": set(),
    "workers": {"codegen"},
    "results": set(),
    "dashboards": {"results"},
    "tuner": {"codegen", "workers", "results"},
}
FRONT_END = {"tuner/commands.py", "tuner/runs.py"}  # These alone may reach `dashboards`.
ONLY_IN = {"ray": {"tuner"}, "optuna": {"tuner"}, "pydantic": {"tuner"}}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


@pytest.mark.parametrize("folder", ALLOWED)
def test_a_folder_imports_only_what_lies_below_it(folder):
    paths, wrong = list((support.ROOT / folder).rglob("*.py")), []
    for path in paths:
        name = str(path.relative_to(support.ROOT))
        allowed = {folder, *ALLOWED[folder], *["dashboards"] * (name in FRONT_END)}
        for first, *rest in imports(path):
            inner = first == "tilefarm" and rest and rest[0] in ALLOWED.keys() - allowed
            if inner or folder not in ONLY_IN.get(first, {folder}):
                wrong.append(f"{name}: {'.'.join([first, *rest])}")
    assert paths
    assert not wrong
