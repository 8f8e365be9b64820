import io
import json
import os
import subprocess
import sys

import pandas as pd
import programs
import pytest

from tilefarm.tuner import display
from tilefarm.tuner.cli import main


@pytest.fixture(scope="module")
def folder(tune):
    return str(tune(programs.softmax(16, 100), budget={"trials": 3}).folder)


def test_tables_in_each_format(folder, capsys):
    assert main(["trials", folder, "--format", "csv"]) == 0
    table = pd.read_csv(io.StringIO(capsys.readouterr().out))
    assert list(table.baseline) == [True, False, False]
    assert main(["best", folder, "--format", "json"]) == 0
    (row,) = json.loads(capsys.readouterr().out)
    assert row["trial"] in list(table.trial)
    for command, wanted in (("trials", "vector_width="), ("best", "speed-up (95%)")):
        assert main([command, folder]) == 0
        assert wanted in capsys.readouterr().out
    assert main(["show", folder, "2", "--emit", "llvm"]) == 0
    assert "define void @tilefarm_" in capsys.readouterr().out


def test_check_lists_dispatches_spaces_and_devices(capsys):
    assert main(["check", "--example", "mlp"]) == 0
    said = capsys.readouterr().out
    assert all(word in said for word in ("matmul_128x1536x384", "softmax", "block_k", "/cpu"))


def test_devices(fake_gpus, capsys):
    assert main(["devices"]) == 0
    said = capsys.readouterr().out
    assert all(word in said for word in ("cpu", "Fake NVIDIA", "hip:gfx942"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run missing.yaml", "cannot read missing.yaml"),
        ("run --example mpl", "Did you mean 'mlp'"),
        ("run --example mlp --trials 0", "at least 1"),
        ("best .", "is not a run"),
        ("show {} 99", "has no trial 99"),
        ("export {} -o out --target cuda:sm_90", "has no target"),
        ("export {} -o out --size D=3", "has no size"),
        ("export {} -o out --trial 2 --trial 3", "are both of"),
        ("compile . {}/../model.mlir -o m", "is not an export"),
    ],
)
def test_bad_input_exits_with_2(folder, tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    assert main(arguments.format(folder).split()) == 2
    out, err = capsys.readouterr()
    assert message in err
    assert out == ""
    assert not list(tmp_path.iterdir())


def test_csv_cells_are_not_formulas(capsys):
    display.data(pd.DataFrame({"name": ["=1+1", "plain"], "value": [-1, 2]}), "csv")
    assert capsys.readouterr().out == "name,value\n'=1+1,-1\nplain,2\n"


def test_extracted_dispatches_are_tuned_without_iree(tmp_path):
    (tmp_path / "m.mlir").write_text(programs.matmul("?", 32, 16))
    (tmp_path / "s.yaml").write_text("input: m.mlir\ntargets: [cpu, 'cuda:sm_90']")
    assert main(["extract", str(tmp_path / "s.yaml"), "-o", str(tmp_path / "m.json")]) == 0
    (tmp_path / "m.mlir").unlink()
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['iree'] = None")
    script = """
from tilefarm.tuner import api, farm
with farm.LocalFarm() as local:
    run = api.run_on(local, {"input": "m.json", "sizes": {"D": 7}}, "run", 2, False)
print(*run.trials().sort_values("target").status)
"""
    environment = {**os.environ, "PYTHONPATH": str(tmp_path)}
    done = subprocess.run(
        [sys.executable, "-c", script],
        cwd=tmp_path,
        env=environment,
        capture_output=True,
        text=True,
    )
    assert done.stdout.split()[:2] == ["ok", "ok"], done.stderr
    assert set(done.stdout.split()[2:]) <= {"untimed", "ok"}
    assert len(done.stdout.split()) == 4
