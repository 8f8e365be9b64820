"""Recorded spaces: reading them, replaying them, learning from them, and when to stop."""

import gzip
import json
import math

import pytest
from support import ROOT

import tilefarm
from tilefarm.errors import InputError
from tilefarm.results import recorded
from tilefarm.results.store import Store, Study, Trial
from tilefarm.tuner.search import history
from tilefarm.tuner.sweep import loader
from tilefarm.tuner.tuning.stopping import EarlyStopping

TABLE = "tile,kind,status,time_ms\n8,a,ok,1.5\n16,b,compile_error,\n16,a,ok,0.25\n"
ROWS = [
    ({"tile": 8, "kind": "a"}, "ok", 1500),
    ({"tile": 16, "kind": "b"}, "compile_error", None),
    ({"tile": 16, "kind": "a"}, "ok", 250),
]
CACHE = """{"device_name": "G1", "kernel_name": "k", "tune_params_keys": ["tile", "kind"],
"cache": {
"8,a": {"tile": 8, "kind": "a", "time": 1.5},
"16,b": {"tile": 16, "kind": "b", "__error__": "CompilationFailedConfig"},
"16,a": {"tile": 16, "kind": "a", "time": 0.25},"""
T4 = {
    "metadata": {"timeunit": "microseconds"},
    "results": [
        {
            "configuration": config,
            "invalidity": "correct" if time else "compile",
            "measurements": [{"name": "time", "value": time or "failed", "unit": ""}],
        }
        for config, _, time in ROWS
    ],
}


def read(tmp_path, text, name="k_G1.csv"):
    (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return recorded.read(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("k_G1.csv", TABLE),
        ("k_G1.csv.gz", gzip.compress(TABLE.encode())),
        ("k_G1.csv", "\ufeffMy runs\r\n\r\n" + TABLE.replace("\n", ",\r\n") + ",,,\r\n"),
        ("k_G1.csv", TABLE.replace(",", ";").replace(".", ",")),
        ("closed.json", CACHE[:-1] + "}\n}"),
        ("open.json", CACHE),
        ("torn.json", CACHE + '\n"32,a": {"tile": 32, "ki'),
        ("k_G1.t4.json", json.dumps(T4)),
    ],
    ids=range(8),
)
def test_every_format_gives_the_same_space(tmp_path, name, text):
    assert read(tmp_path, text, name) == recorded.Recorded("k", "G1", ROWS)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TABLE.replace("1.5", "fast"), r"csv:2: the time should be a number above 0"),
        (TABLE.replace("0.25", "0,25"), r"csv:4: 5 cells under 4 columns"),
        (TABLE.replace("compile_error", "odd"), r"csv:3: 'odd' is no status"),
        (TABLE.replace("8,a", ",a"), r"csv:2: tile has no value"),
        (TABLE.replace("time_ms", "time"), r"csv:1: a recorded space is JSON, or a table"),
        (TABLE.splitlines()[0], "holds no configs"),
        (CACHE.replace('"tile": 8, ', ""), "entry '8,a': 'tile' is missing"),
        ('{"results": [3]}', "result 1: not laid out"),
        ('{"results":\n[}', r"csv:2: not JSON"),
        (gzip.compress(TABLE.encode()), "ends in .gz"),
    ],
    ids=range(10),
)
def test_a_bad_file_is_refused_with_its_place(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, text)


def test_the_published_formats_agree():
    folder = ROOT.parent / "shared" / "spaces"
    if not folder.is_dir():
        pytest.skip("../shared/spaces is not here")
    table = recorded.read(folder / "convolution_A100.csv.gz").rows
    cache, t4 = (recorded.read(path).rows for path in sorted((folder / "formats").glob("*.json")))
    assert cache == t4
    assert (len(table), len(cache), sum(row.status != "ok" for row in cache)) == (4362, 200, 15)
    assert cache[0].time_us == pytest.approx(table[0].time_us, rel=1e-5)


def write_space(path, scale=1):
    """256 rows, of which the best has x=8, y=6."""
    lines = ["x,y,status,time_ms"]
    for x, y in ((x, y) for x in range(1, 17) for y in range(1, 17)):
        time = scale * (1 + math.log2(x / 8) ** 2 + math.log2(y / 6) ** 2)
        lines.append(f"{x},{y},run_error," if x * y > 200 else f"{x},{y},ok,{time}")
    path.write_text("\n".join(lines))
    return path


def replay(tmp_path, out="run", **sweep):
    sweep = {"recorded": write_space(tmp_path / "bowl_G1.csv"), **sweep}
    return tilefarm.run(sweep, tmp_path / out, progress=False)


def test_a_replay_is_marked_and_resumes(tmp_path):
    first = replay(tmp_path, budget={"trials": 8}).trials()
    run = replay(tmp_path, budget={"trials": 40})
    trials, best = run.trials(), run.best().iloc[0]
    assert trials[:8].time_us.tolist() == pytest.approx(first.time_us.tolist(), nan_ok=True)
    assert len(trials) == len(trials.drop_duplicates(["param_x", "param_y"])) == 40
    assert trials.replayed.all()
    assert (best.dispatch, best.card, best.time_us) == ("bowl", "G1", 1000)
    assert run.study().best_params == {"x": 8, "y": 6}


def test_a_replay_says_why_it_stopped(tmp_path):
    run = replay(tmp_path, budget={"stall": 7})
    gains = EarlyStopping(None if math.isnan(time) else time for time in run.trials().time_us)
    assert gains.stalled == 7
    assert "stalled" in run.best().stopped.item()
    run = replay(tmp_path, "all", space={"x": [2, 4, 8, 15, 16]}, search={"sampler": "exhaustive"})
    assert (len(run.trials()), run.best().stopped.item()) == (80, "every config has been tried")


@pytest.mark.parametrize("kind", ["file", "run"])
def test_history_guides_a_sweep_and_lends_it_no_times(tmp_path, kind):
    earlier = write_space(tmp_path / "bowl_G0.csv", scale=0.001)
    if kind == "run":
        earlier = replay(tmp_path, "earlier", recorded=earlier, budget={"trials": 40}).folder
    trials = replay(tmp_path, history=earlier, budget={"trials": 2}).trials()
    assert trials.time_us.min() == 1000


@pytest.mark.parametrize(
    ("sweep", "message"),
    [
        ({"history": ["absent.csv"]}, "history.0: cannot read absent.csv"),
        ({"space": {"z": [1]}}, "space.z: the file has no such parameter"),
        ({"space": {"x": [17]}}, "space.x: the file has no rows with 17"),
        ({"budget": {"roofline": 0.9}}, "has no roofline"),
    ],
)
def test_a_bad_replay_leaves_no_folder(tmp_path, sweep, message):
    with pytest.raises(InputError, match=message):
        replay(tmp_path, **sweep)
    assert not (tmp_path / "run").exists()


def test_a_study_learns_from_the_likest_studies_of_its_run(tmp_path):
    def study(key, name="main_dispatch_1_matmul_8x8_f32", card="G1", flops=1e6, template="t"):
        choices = {"template": [template], "x": list(range(20))}
        return Study(key, name, [], "cpu", card, "warm", 1, "", choices, flops, flops)

    studies = [
        study("ours"),
        study("other template", template="u"),
        study("other kind", name="main_dispatch_3_reduction_8_f32"),
        study("other dispatch", name="main_dispatch_2_matmul_16x8_f32", flops=4e6),
        study("other card", card="G2"),
        study("other size", flops=2e6),
        study("barely begun", card="G3"),
    ]
    other = tmp_path / "other.csv"
    other.write_text(TABLE)
    found = history.History(loader.load({"input": "x.mlir", "history": other}))
    with Store(tmp_path, write=True) as store, store.transaction():
        store.put_fact("studies", [each.key for each in studies])
        for number, each in enumerate(studies):
            store.put(each)
            for x in range(3 if each.card == "G3" else 10):
                config = {"template": each.choices["template"][0], "x": x}
                store.put(Trial(each.key, config, "native", False, "ok", 0, time_us=number + 1))
        sources = found.sources(store, "ours")
        assert found.sources(store, "ours") == sources
        assert "is not used" in found.notes(store)[0]
    keys = [studies[int(source.times[0]) - 1].key for source in sources]
    assert keys == ["other size", "other card", "other dispatch", "other kind"]


def test_small_gains_add_up_and_the_roofline_stops_a_study():
    assert EarlyStopping([100, 99, None, 98.5]).reason(3, None).startswith("it stalled")
    assert EarlyStopping([100, 99, 98.5, 97.5]).reason(3, None) == ""
    assert EarlyStopping([100]).reason(None, 0.9, floor_us=89) == ""
    assert EarlyStopping([100]).reason(None, 0.9, floor_us=91) == "it reached 91% of the roofline"
    worths = [EarlyStopping(times).worth(0, 2, 60) for times in ([100], [200, 100], [100] * 9)]
    assert worths == [800, 80, 20]
