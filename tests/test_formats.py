"""What an earlier release stored still opens. Files in tests/stored are never written again."""

import shutil

import support

import tilefarm


def test_a_run_of_format_1(tmp_path):
    run = tilefarm.open(
        shutil.copytree(support.ROOT / "tests" / "stored" / "run-1", tmp_path / "run")
    )
    trials, best = run.trials(), run.best()
    assert set(trials.target) == {"cpu", "hip:gfx942"}
    assert sorted(trials.status) == ["ok", "ok", "untimed", "untimed"]
    assert list(best["size"]) == ["D=8", "D=8"]
    assert best.time_us[0] > 0
    assert len(run.study(target="cpu").trials) == 2
    ours = trials.query("target == 'hip:gfx942' and not baseline").trial.item()
    assert "s_endpgm" in run.show(ours)
    assert run.export(tmp_path / "out", trials=[ours])[0].trials
