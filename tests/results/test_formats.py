"""What an earlier release stored still opens. Files in tests/stored are never written again."""

import json
import math

import pytest
import support

import tilefarm
from tilefarm.results import bulk
from tilefarm.results.rows import Trial
from tilefarm.results.store import FORMAT, Store


@pytest.fixture
def run(tmp_path):
    return tilefarm.open(support.stored_run(tmp_path / "run"))


def test_a_writer_brings_format_1_up_to_date_and_changes_no_result(run):
    trials, best = run.trials(), run.best()
    Store(run.folder, write=True).close()
    with Store(run.folder) as store:
        assert (store.format, store.events()) == (FORMAT, [])
    assert run.trials().equals(trials)
    assert run.best().equals(best)


def test_a_run_of_format_1(run, tmp_path):
    trials, best = run.trials(), run.best()
    assert set(trials.target) == {"cpu", "hip:gfx942"}
    assert sorted(trials.status) == ["ok", "ok", "untimed", "untimed"]
    assert list(best["size"]) == ["D=8", "D=8"]
    assert best.time_us[0] > 0
    assert len(run.study(target="cpu").trials) == 2
    ours = trials.query("target == 'hip:gfx942' and not baseline").trial.item()
    assert "s_endpgm" in run.show(ours)
    assert run.export(tmp_path / "out", trials=[ours])[0].trials


def test_a_run_of_format_2_over_a_users_kernel(tmp_path):
    run = tilefarm.open(support.stored_run(tmp_path / "run", 2))
    trials = run.trials()
    assert list(trials.status) == ["ok", "ok", "wrong_result"]
    assert list(trials["metric_floats/us"][:2]) == pytest.approx(list(64 / trials.time_us[:2]))
    assert "joined" in set(run.events().kind)
    assert "tilefarm_entry" in run.show(2)
    (winner,) = json.loads(run.export(tmp_path / "w.json", trials=[2]).read_text())["winners"]
    assert (winner["size"], winner["options"]) == ({"n": 64}, ["-DSTEP=2"])


def test_trials_read_in_bulk_are_those_that_were_stored(tmp_path, monkeypatch):
    monkeypatch.setattr(bulk, "BATCH", 2)
    odd = 'a "b", \\ \0 \n é 😀'
    with Store(tmp_path, write=True) as store, store.transaction():
        for n in (1, 2, 3, 7, 8):  # Baselines that were replaced leave gaps.
            timed = {"time_us": n / 3, "samples_us": [1.5] * n, "conditions": {"high": math.inf}}
            config = {odd: [odd, 2**70, 0.1, True][n % 4], "n": n}
            store.put(Trial("s", config, "", False, "ok", 1e9 / 7, odd, trial=n, **timed))
        columns, trials = store.trial_columns(), store.trials()
    assert columns.pop("samples") == [1, 2, 3, 7, 8]
    assert columns == {name: [getattr(trial, name) for trial in trials] for name in columns}
    assert set(vars(trials[0])) - set(columns) == {"samples_us"}


def test_a_run_of_format_3_whose_baseline_failed(tmp_path):
    run = tilefarm.open(support.stored_run(tmp_path / "run", 3))
    assert list(run.trials().status) == ["compile_error", "ok"]
    (row,) = run.best().itertuples()
    assert (row.verdict, row.trial, row.library) == ("unopposed", 2, "")
    assert math.isnan(row.speedup)
    assert row.time_us > 0
