"""Runs the manual's commands and snippets, with two tiny sweeps in place of those that it names.

Each distinct form of a command runs once. One that needs a cluster, or serves until it is stopped,
is only parsed, and so is `doctor`, which has tests of its own.
"""

import re
import shlex
import shutil
from argparse import Namespace
from pathlib import Path
from unittest.mock import create_autospec

import programs
import pytest
from ruamel.yaml import YAML
from support import ROOT

import tilefarm
from tilefarm.tuner import api, cli, runs
from tilefarm.tuner.cli import commands
from tilefarm.tuner.farm.pool import LocalFarm
from tilefarm.tuner.sweep import loader
from tilefarm.tuner.tuning import benchmarking

PAGES = {
    path.name: path.read_text() for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
}
FILES = {
    "model.mlir": programs.transpose(16, 8),
    "program.yaml": "input: model.mlir\ntargets: [cpu]\nbudget: {trials: 3}",
    "k.c": "void k(float *y) { for (int i = 0; i < 64; i += STEP) y[i] = y[i + STEP - 1] = 1; }",
    "kernel.yaml": "kernel: {source: k.c, name: k, arguments: [{name: y, dtype: float32, "
    "shape: [64], access: out}]}\nspace: {STEP: [1, 2]}\ntargets: [cpu]",
}
LATE = ["export", "compile", "verify", "compare"]  # Each needs what comes before it.


def blocks(page, *languages):
    found = re.findall(r"^```(\w+)\n(.*?)^```", PAGES[page], re.M | re.S)
    return [text for language, text in found if language in languages]


def kind_of(page):
    sweeps = blocks(page, "yaml")
    return "kernel" if sweeps and re.search("^kernel:", sweeps[0], re.M) else "program"


def command_lines():
    for page in PAGES:
        text = "".join(blocks(page, "sh", "bash", "console")).replace("\\\n", " ")
        text += "".join(re.findall(r"^    (tilefarm .*\n)", PAGES[page], re.M))  # an indented block
        for line in re.findall(r"(?:^|&& |^\$ )tilefarm ([^\n|>&]*)", text, re.M):
            yield page, shlex.split(line, comments=True)


def with_stand_ins(page, words):
    """The parsed command, with its files replaced. None if it cannot run here."""
    given = vars(cli.parser().parse_args(words))
    if given.get("example"):
        loader.example(given["example"])
    name = given["command"]
    if name in ("dashboard", "doctor") or given.get("address"):
        return None
    kind = "kernel" if name == "bench" else kind_of(page)
    kind = "program" if name in ("extract", "compile", "verify") else kind
    ending = "".join(Path(given.get("out") or "").suffixes)
    outs = {"run": None, "bench": f"runs/bench-{bool(given.get('against'))}", "init": "new.yaml"}
    stand_ins = dict.fromkeys(["example", "trials", "target", "card", "size", "dispatch"]) | {
        "sweep": f"{kind}.yaml",
        "file": "k.c" if kind == "kernel" else "model.mlir",
        "input": given.get("input") and "model.mlir",
        "run": f"runs/{kind}",
        "out": outs.get(name, given.get("out") and f"{kind}-{name}{ending}"),
        "export": "program-export" + "/cpu" * (name == "compile"),
        "trial": 2 if name == "show" else [],
        "against": given.get("against") and f"runs/{kind}",
        "seconds": 0,
    }
    stand_ins |= dict.fromkeys(["before", "after"], "runs/bench-False")
    return {key: stand_ins.get(key, value) for key, value in given.items()}


@pytest.fixture(scope="module")
def sandbox(tmp_path_factory):
    if not shutil.which("cc"):
        pytest.skip("there is no C compiler")
    folder = tmp_path_factory.mktemp("docs")
    for name, text in FILES.items():
        (folder / name).write_text(text)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setattr(api, "RayFarm", lambda address: LocalFarm())
        patch.setattr(benchmarking, "PASSES", 1)
        patch.setattr(benchmarking, "ROUNDS", 6)
        for kind in ("program", "kernel"):
            assert cli.main(["run", f"{kind}.yaml"]) == 0
        yield folder


def test_commands(sandbox):
    forms = {str(form): form for line in command_lines() if (form := with_stand_ins(*line))}
    ordered = sorted(forms.values(), key=lambda f: [f["command"] == name for name in LATE[::-1]])
    assert {"run", "bench", "trials", *LATE[:2]} <= {form["command"] for form in ordered}
    for form in ordered:
        Path("new.yaml").unlink(missing_ok=True)
        if form["command"] not in ("run", "extract"):  # The fixture and test_cli.py run these.
            getattr(commands, form["command"])(Namespace(**form))
            assert not form.get("out") or Path(form["out"]).exists()


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")])
def test_python_snippets(sandbox, page, monkeypatch):
    """Calls that take seconds are only checked against their signatures: commands make them too."""
    run = runs.open(f"runs/{kind_of(page)}")
    bench = runs.open("runs/bench-False") if Path("runs/bench-False").exists() else run
    for name in ("run", "bench", "open"):
        monkeypatch.setattr(
            tilefarm, name, create_autospec(getattr(api, name), return_value=run), False
        )
    monkeypatch.setattr(runs.Run, "export", create_autospec(runs.Run.export))
    monkeypatch.setattr(
        tilefarm, "compare", lambda a, b, **options: runs.compare(bench, bench, **options), False
    )
    names = {"tilefarm": tilefarm, "run": run, "__name__": "docs"}
    for text in blocks(page, "python"):
        exec(compile(text, page, "exec"), names)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "yaml")])
def test_sweeps(page):
    for text in blocks(page, "yaml"):
        keys = YAML(typ="safe").load(text)
        if not {"input", "kernel", "recorded"} & set(keys):  # It shows a part of a sweep.
            own = {"constraints", "metrics"} & set(keys)
            keys |= {"kernel": {"source": "k.c"}} if own else {"input": "model.mlir"}
        assert loader.load(keys).sweep.model_fields_set == set(keys)


@pytest.mark.parametrize("page", PAGES)
def test_links(page):
    home = ROOT if page == "README.md" else ROOT / "docs"
    prose = re.sub(r"```.*?```|`[^`]*`", "", PAGES[page], flags=re.S)
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        path = home / (name or page)
        assert path.exists()
        headings = re.findall(r"^#+ (.*)", path.read_text(), re.M) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
