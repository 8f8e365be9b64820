"""The report and the dashboard. Times here are made up, but for those of the stored run."""

import contextlib
import dataclasses
import http.client
import json
import re
import threading

import numpy as np
import pytest
import support
from playwright.sync_api import expect
from rigs import synthetic
from rigs.browser import CHROMIUM, chromium, drawn

import tilefarm
from tilefarm.dashboards import documents, failures, live, notebook, report, searches, server
from tilefarm.results.store import Event, Store, Study, Trial
from tilefarm.tuner import cli
from tilefarm.tuner.cli import optuna_dashboard
from tilefarm.tuner.listings import Listings

START = synthetic.START
ODD = '</script><!--<b id="odd">$x$ &amp; %{y}</b>'


@contextlib.contextmanager
def writing(folder):
    with Store(folder, write=True) as store, store.transaction():
        yield store


def add_study(store, name, card, trials, **fields):
    """`trials` are (status, time, message). The first is the baseline, which has a config."""
    key = f"s{len(store.studies())}"
    store.put(Study(key, name, ["static"], "cuda:sm_90", card, "warm", 1, "", {}, **fields))
    store.put_fact("studies", [*store.fact("studies", []), key])
    for n, (status, time_us, message) in enumerate(trials):
        config = {ODD: [ODD, "plain"][n % 2], "BLOCK": n // 2}
        named = (key, config, "source", n == 0, status, START + n)
        store.put(Trial(*named, time_us=time_us, message=message, device="emulator"))


def embedded(path):
    found = re.findall(r'<script type="application/json" id="(.*?)">(.*?)<', path.read_text())
    return {name: json.loads(text) for name, text in found}


def documents_of(folder, tmp_path, **options):
    report.write(folder, tmp_path / "report.html", **options)
    return embedded(tmp_path / "report.html")


@contextlib.contextmanager
def serving(application):
    with server.Server(application, "127.0.0.1", 0) as running:
        threading.Thread(target=running.serve_forever, args=[0.02]).start()
        try:
            yield running
        finally:
            running.shutdown()


def ask(running, path, method="GET", **headers):
    with contextlib.closing(http.client.HTTPConnection(*running.server_address)) as connection:
        connection.request(method, path, headers=headers)
        response = connection.getresponse()
        return response.status, response.read().decode()


@pytest.fixture(scope="module")
def farm_run(tmp_path_factory):
    folder = synthetic.write(tmp_path_factory.mktemp("run"), 120, 2, {"slow": 1, "fast": 0.5})
    with writing(folder) as store:
        store.put(Event(START + 60, "slow/0", "drift", value=1.12))
        store.put(Event(START + 119, "fast/1", "unhealthy", "uncorrectable ECC error"))
        times = {"untuned_us": 3000, "tuned_us": 1500, "driver": "cuda"}
        gain = {"speedup": 2, "speedup_low": 1.9, "speedup_high": float("inf")}
        where = {"target": "cuda:sm_90", "card": "slow", "size": "static"}
        store.put_fact("whole", [where | times | gain])
    return folder


@pytest.fixture(scope="module")
def odd_run(tmp_path_factory):
    """Replayed, untimed and failed studies of a user's kernel, with markup wherever text goes."""
    with writing(folder := tmp_path_factory.mktemp("odd")) as store:
        store.put_fact("sweep", {"name": ODD, "kernel": {"source": "saxpy.cu"}})
        timed = [("ok", 50.0 - n, "") for n in range(14)]
        add_study(store, ODD, ODD, timed, replayed=True)
        add_study(store, "emulated", "emulator", [("untimed", None, "")] * 2)
        add_study(store, "broken", "A100", [("compile_error", None, f"error: {ODD}")])
    return folder


@pytest.fixture
def stored_run(tmp_path):
    return support.stored_run(tmp_path / "stored")


@pytest.fixture(scope="module")
def browser():
    if not CHROMIUM:
        pytest.skip("chromium is not on PATH")
    with chromium() as started:
        yield started


@pytest.fixture
def visit(browser):
    """Opens a page, which may neither log an error nor ask for anything outside itself."""
    page, problems, asked = browser.new_page(), [], []
    page.on("pageerror", lambda error: problems.append(error.stack))
    page.on("console", lambda line: line.type == "error" and problems.append(line.text))
    page.on("request", lambda request: asked.append(request.url))
    page.set_default_timeout(120_000)
    expect.set_options(timeout=120_000)

    def go(url):
        page.goto(url)
        drawn(page)
        return page

    yield go
    page.close()
    assert not problems
    assert all(each.startswith((asked[0], "blob:")) for each in asked)


def column(page, table, label):
    place = page.locator(f"#{table} th").all_inner_texts().index(label) + 1
    return page.locator(f"#{table} td:nth-child({place})").all_inner_texts()


def test_importance_finds_what_sets_the_time(farm_run, tmp_path):
    shares = documents_of(farm_run, tmp_path)["study/slow0"]["importance"]["blocked"]
    assert sorted(shares, key=shares.get, reverse=True)[:2] == ["tile_m", "warps"]
    assert shares["tile_m"] > 0.7
    assert "template" not in shares


def test_importance_discounts_chance():
    rng = np.random.default_rng(0)
    noise = [searches.importance(np.arange(40) // 2, rng.uniform(1, 2, 40)) for _ in range(50)]
    assert np.mean(noise) < 0.15  # Twenty groups of two would explain half of it.
    assert searches.importance(np.arange(9), rng.uniform(1, 2, 9)) is None
    assert searches.importance(np.arange(9) // 3, np.ones(9)) is None


def test_failures_are_grouped_by_cause(farm_run, tmp_path):
    groups = documents_of(farm_run, tmp_path)["overview"]["failures"]["groups"]
    trials = tilefarm.open(farm_run).trials().set_index("trial")
    counts = trials["status"].value_counts().drop("ok").to_dict()
    assert {group["status"]: group["count"] for group in groups} == counts
    assert all(group["message"] == trials["message"][group["trial"]] for group in groups)
    assert groups[0]["shared"] == {"stages": 4, "tile_n": 256}
    one, other = (f"while compiling:\nk.cu(3): error: {text}" for text in ("no x", "bad type"))
    assert failures.cause(one) != failures.cause(other)


def test_farm_health_leaves_out_a_pause(tmp_path):
    with writing(tmp_path) as store:
        add_study(store, "k", "A", [])
        for n, finished in enumerate([10, 20, 30, 86_410, 86_420, 86_430]):
            named = ("s0", {"n": n}, "source", False, "timeout" if n == 1 else "ok")
            store.put(Trial(*named, START + finished, "gpu", busy_s=5))
        store.put(Event(START + 15, "gpu", "unhealthy"))
        store.put(Event(START + 86_405, "gpu", "joined"))
    health = documents_of(tmp_path, tmp_path)["overview"]["farm"]
    [device] = health["devices"]
    assert (health["seconds"], device["state"], device["faults"]) == (50, "healthy", 1)
    assert (device["busy"], device["use"], device["per_minute"]) == (0.6, [0.6], 7.2)


def test_a_benchmark_is_not_shown_as_a_search(farm_run, tmp_path):
    with writing(tmp_path) as store:
        add_study(store, "k", "A", [])
        conditions = {"roles": ["baseline"], "noise": float("nan")}
        store.put(Trial("s0", {}, "iree", True, "ok", START, time_us=2, conditions=conditions))
    found = documents_of(tmp_path, tmp_path)
    assert [(s["searched"], s["since_best"]) for s in found["overview"]["studies"]] == [
        (False, None)
    ]
    assert found["trial/1"]["conditions"] == {"noise": None}
    assert all(s["searched"] for s in documents_of(farm_run, tmp_path)["overview"]["studies"])


def test_what_a_report_holds_is_bounded(farm_run, tmp_path, monkeypatch):
    monkeypatch.setattr(documents, "MOST_ROWS", 100)
    monkeypatch.setattr(documents, "MOST_CHARACTERS", 1000)
    monkeypatch.setattr(report, "MOST_DETAILED", 20)
    monkeypatch.setattr(report, "CODE_BYTES", 4000)
    found = documents_of(farm_run, tmp_path, listings=lambda _: lambda _: {"asm": "x" * 1500})
    assert found["overview"]["embedded"] == {"samples": 20, "code": 4}
    for study in found["overview"]["studies"]:
        search = found[f"study/{study['key']}"]
        assert (len(search["trial"]), search["total"]) == (101, 120)
        assert {study["best"], *search["baselines"]} <= set(search["trial"])
        assert found[f"trial/{study['best']}"]["code"]["asm"].endswith("[500 more characters]")


def test_the_command_reports_a_run_of_format_1(stored_run, tmp_path):
    before = (stored_run / "store.sqlite").read_bytes()
    assert cli.main(["report", str(stored_run), "-o", str(tmp_path / "r.html")]) == 0
    found, run = embedded(tmp_path / "r.html"), tilefarm.open(stored_run)
    best = run.best().iloc[0]
    code = found[f"trial/{best['trial']}"]["code"]
    assert code["Assembly"] == run.show(best["trial"])
    assert code["dispatch_config"].startswith(f"iree_codegen.dispatch_config @{best['dispatch']} ")
    assert cli.main(["report", str(tmp_path), "-o", str(tmp_path / "r.html")]) == 2
    assert cli.main(["report", str(stored_run), "-o", str(stored_run / "store.sqlite")]) == 2
    assert (stored_run / "store.sqlite").read_bytes() == before


def test_a_kernel_outside_a_program_has_no_dispatch_config(stored_run):
    with writing(stored_run) as store:
        store.put_fact("programs", [])
        trial = next(trial for trial in store.trials() if trial.kernel)
        assert list(Listings(store)(trial)) == ["Assembly"]
        assert Listings(store)(dataclasses.replace(trial, kernel=None)) == {}


def test_the_server_only_reads(farm_run):
    with serving(live.application(farm_run)) as running:
        assert json.loads(ask(running, "/trial/1")[1])["baseline"]
        assert ask(running, "/", Host="localhost:9000")[0] == 200
        assert ask(running, "/overview", Host="elsewhere.invalid")[0] == 403
        assert {ask(running, "/overview", verb)[0] for verb in ("POST", "PUT", "DELETE")} == {405}
        for path in (
            "/store.sqlite",
            "/study/none",
            "/trial/9999",
            "/trial/x",
            "/trial/" + "9" * 99,
        ):
            assert ask(running, path)[0] == 404
        with pytest.raises(tilefarm.TilefarmError, match="--port"):
            server.Server(None, *running.server_address)


def test_the_dashboard_listens_on_loopback(farm_run, monkeypatch, capsys):
    monkeypatch.setattr(server.Server, "serve_forever", lambda _: None)
    assert cli.main(["dashboard", str(farm_run), "--port", "0"]) == 0
    assert "http://127.0.0.1:" in capsys.readouterr().err
    assert cli.main(["dashboard", str(farm_run), "--port", "70000"]) == 2
    assert cli.main(["dashboard", str(farm_run), "--against", str(farm_run / "none")]) == 2


def test_optuna_dashboard_gets_every_study(odd_run):
    with serving(optuna_dashboard.application(odd_run)) as running:
        studies = json.loads(ask(running, "/api/studies")[1])["study_summaries"]
        first = json.loads(ask(running, f"/api/studies/{studies[0]['study_id']}")[1])
    assert [s["study_name"].endswith("(replayed)") for s in studies] == [True, False, False]
    assert [trial["values"] for trial in first["trials"]] == [[50.0 - n] for n in range(14)]


def test_a_notebook_shows_a_summary(farm_run, odd_run):
    run = tilefarm.open(farm_run)
    shown = run._repr_html_()
    assert all(f"{speedup:.2f}x (" in shown for speedup in run.best()["speedup"])
    assert "2.00x (1.90 to inf)" in shown
    shown = notebook.summary(odd_run)
    assert ODD not in shown and "&lt;b id=" in shown
    assert all(
        f"<td>{word}</td>" in shown for word in ("unconfirmed, replayed", "untimed", "failed")
    )


def test_the_page_answers_the_six_questions(farm_run, tmp_path, visit, monkeypatch):
    monkeypatch.setattr(report, "MOST_DETAILED", 20)
    earlier = synthetic.write(tmp_path / "earlier", 120, 1, {"slow": 3})
    report.write(farm_run, tmp_path / "r.html", earlier, lambda _: lambda _: {"Assembly": ODD})
    page, run = visit((tmp_path / "r.html").as_uri()), tilefarm.open(farm_run)
    best = run.best().query("card == 'slow'")[::-1]
    trials = run.trials().query("card == 'slow' and dispatch == 'main_dispatch_1_matmul'")
    assert page.locator("main .plot:visible .main-svg:first-child").count() == 13

    assert "3.00 ms → 1.50 ms" in page.inner_text("#gain-tiles")
    assert column(page, "gain-table", "Speed-up") == [f"{x:.2f}\xd7" for x in best["speedup"]]
    assert column(page, "gain-table", "Share") == ["80%", "20%"]  # Twice the time, launched twice.

    def plotted(name):
        return page.evaluate(f"document.querySelector('#{name} .plot').data")

    assert plotted("progress")[1]["y"][-1] == trials["time_us"].min()
    assert plotted("roofline")[-1]["y"][1] == pytest.approx(1000 * best["tflop_per_s"].iloc[0])

    page.locator("#progress .point").last.scroll_into_view_if_needed()
    page.locator("#progress .point").last.click(force=True)  # Plotly lays a pane over its points.
    expect(page.locator("#trial-title")).to_contain_text(f"{trials['time_us'].max() / 1000:.2f} ms")
    page.keyboard.press("Escape")

    page.select_option("#heat-y", "unroll")
    drawn(page)
    cells = trials.pivot_table("time_us", "param_unroll", "param_tile_m", "min").to_numpy(float)
    assert np.allclose(10 ** np.array(plotted("heat")[0]["z"], float), cells, equal_nan=True)

    page.fill("#trial-table input", "tile_m>=128 XOR time<0.4ms")
    page.click("#trial-table th button:text-is('Time')")
    wanted = trials.query("param_tile_m >= 128 and param_swizzle == 'xor' and time_us < 400")
    wanted = wanted.sort_values("time_us", ascending=False)["trial"].astype(str)[:15].tolist()
    assert len(wanted) > 3 and column(page, "trial-table", "Trial") == wanted
    page.click("#trial-table td button")
    expect(page.locator("#trial")).to_contain_text("this file does not hold")
    expect(page.locator("#trial")).to_contain_text("swizzle=xor")
    page.keyboard.press("Escape")
    page.click("#winner button")
    expect(page.locator("#trial details pre")).to_have_text(ODD)
    drawn(page)
    assert [len(trace["y"]) for trace in plotted("samples")] == [12, 12, 12]

    assert "bytes of shared memory" in column(page, "failure-table", "Message")[0]
    states = ["healthy", "unhealthy", "healthydrifting", "healthy"]
    assert column(page, "device-table", "State") == states
    assert column(page, "change-table", "Note") == ["", "only in B"]
    assert column(page, "verdict-table", "Verdict")[:3] == ["faster", "faster", "undecided"]
    page.keyboard.press("Escape")
    page.select_option("#side-a", index=2)
    page.select_option("#side-b", index=1)
    speeds = [float(text[:-1]) for text in column(page, "change-table", "Speed")]
    assert speeds == pytest.approx([0.5, 0.5], rel=0.25)  # B is now the slow card.


def test_the_page_marks_what_was_not_measured_and_keeps_text_as_text(odd_run, tmp_path, visit):
    report.write(odd_run, tmp_path / "r.html")
    page = visit((tmp_path / "r.html").as_uri())
    marks = ["replayed", "untimed", "unconfirmed", "failed"]
    assert page.locator("#banners .badge").all_inner_texts() == marks
    assert "replayed" in page.inner_text("#gain-tiles")
    assert page.inner_text("h1") == ODD
    assert column(page, "gain-table", "Dispatch") == [ODD]
    assert column(page, "failure-table", "Message") == [f"error: {ODD}"]
    assert page.text_content("#gain-times .ytick text") == ODD
    assert ODD in page.locator("#importance .ytick text").all_text_contents()
    for index, verdict in [(1, "untimed"), (2, "failed")]:
        page.select_option("#scope", index=index)
        assert column(page, "gain-table", "Verdict") == [verdict]
        assert "Not measured" in page.inner_text("#gain-tiles")
    assert page.locator("#odd").count() == 0


def test_the_dashboard_follows_a_run_from_empty(tmp_path, visit):
    store = Store(tmp_path, write=True)
    with contextlib.closing(store), serving(live.application(tmp_path)) as running:
        page = visit(running.url)
        assert "This run has no study" in page.inner_text("#gain-table")
        with store.transaction():
            add_study(store, "saxpy", "A100", [("ok", 8.0, ""), ("ok", 2.0, "")])
        expect(page.locator("#gain-tiles")).to_contain_text("8.00 µs → 2.00 µs")
        page.click("#winner button")
        expect(page.locator("#trial-title")).to_contain_text("Trial 2")
        page.goto("about:blank")  # It must not outlive its server.
