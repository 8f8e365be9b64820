"""Tunes whole models on this CPU, and times them in turns with IREE's own builds and onnxruntime.

    python benchmarks/models.py --minutes 10 minilm DIR/resnet18.onnx

`minilm` is fetched from Hugging Face. export_models.py writes two others. It needs onnxruntime.
"""

import argparse
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime

import tilefarm
from tilefarm.codegen.iree import bundle, tools
from tilefarm.codegen.program import Program
from tilefarm.results.store import Store
from tilefarm.tuner import records
from tilefarm.tuner.plan import hotspots, model_source
from tilefarm.tuner.plan.model_runner import Model
from tilefarm.workers.devices.cpu import probe
from tilefarm.workers.iree import build_comparison, profile
from tilefarm.workers.timing import clock, sampling

MINILM = {"input": "Xenova/all-MiniLM-L6-v2", "sizes": {"batch_size": 1, "sequence_length": 128}}
OTHER_FLAGS = ["--iree-opt-data-tiling"]


def inputs_for(session: onnxruntime.InferenceSession, subject: Model) -> dict[str, np.ndarray]:
    rng, feeds = np.random.default_rng(0), {}
    for described, value in zip(session.get_inputs(), subject.sizes[0].values, strict=True):
        if value.dtype == "f32":
            feeds[described.name] = rng.standard_normal(value.shape, np.float32)
        else:
            limits = {"attention_mask": (1, 2), "token_type_ids": (0, 2)}.get(
                described.name, (0, 30_000)
            )
            feeds[described.name] = rng.integers(*limits, value.shape)
    return feeds


def session_for(path: Path, threads: int) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    # Threads that spin after a call would take the cores from whoever runs next.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def sweep_for(name: str, targets: list[str]) -> dict[str, object]:
    return (MINILM if name == "minilm" else {"input": name}) | {"targets": targets}


def stored(run: tilefarm.Run) -> tuple[Model, list[Program]]:
    with Store(run.folder) as store:
        return records.subject(store), list(records.programs(store).values())


def percentages(shares: dict[str, float]) -> str:
    return ", ".join(f"{name} {share:.1%}" for name, share in shares.items())


def print_shares(program: Program, costs: dict[str, float], winners: dict[str, str]) -> None:
    """`winners` has the generator of each dispatch in the export."""
    won = dict.fromkeys(("native", "iree", "neither"), 0.0)
    for name, cost in costs.items():
        won[winners.get(name, "neither")] += cost / sum(costs.values())
    print(f"of the untuned time, covered by: {percentages(hotspots.coverage(program, costs))}")
    print(f"of the untuned time, won by: {percentages(won)}", flush=True)


def without_a_card(name: str, targets: list[str], out: Path) -> None:
    """One config of each dispatch, emulated if it is ours, and all of them in one export."""
    folder = out / Path(name).stem
    run = tilefarm.run(sweep_for(name, targets), folder / "gpu", trials=2, progress=False)
    trials = run.trials().query("not baseline")
    print(f"\n== {name}", trials.value_counts(["target", "generator", "status"]), sep="\n")
    print(
        trials.query("status != 'untimed'")[["dispatch", "message"]].to_string(),
        run.skipped().to_string(),
        sep="\n",
    )
    subject, programs = stored(run)
    for program in programs:
        size = subject.weightiest
        costs = {site.name: hotspots.estimate(site, program, size) or 0 for site in program.sites}
        shares = percentages(hotspots.coverage(program, costs))
        print(f"{program.target.name}: {len(costs)} dispatches; by estimate, covered by: {shares}")
    untimed = list(trials.query("status == 'untimed'").trial)
    for each in run.export(folder / "tuned", trials=untimed):
        print(f"{each.target}: {each.proof}, {len(each.trials)} entries read back", flush=True)


def benchmark(name: str, minutes: float, out: Path) -> None:
    sweep = sweep_for(name, ["cpu"])
    model, folder, start = (
        model_source.locate(sweep["input"], Path(sweep["input"])),
        out / Path(name).stem,
        time.monotonic(),
    )
    run = tilefarm.run(sweep | {"budget": {"time": 60.0 * minutes}}, folder / "run", progress=False)
    trials, best = run.trials(), run.best()
    print(
        f"\n== {name}: {time.monotonic() - start:.0f} s, {trials.status.value_counts().to_dict()}"
    )
    best["generator"] = best.trial.map(trials.set_index("trial").generator)
    columns = [
        "dispatch",
        "trials",
        "generator",
        "baseline_us",
        "time_us",
        "speedup",
        "roofline",
        "note",
    ]
    print(
        best[columns].round(2).to_string(index=False),
        run.skipped().to_string(),
        sep="\n",
        flush=True,
    )

    (exported,) = run.export(folder / "tuned")
    print(*exported.notes, sep="\n")
    subject, (program,) = stored(run)
    flags = {
        "tuned": [f"@{exported.folder / 'iree.flags'}"],
        "default": program.flags,
        "data tiling": [*program.flags, *OTHER_FLAGS],
    }
    with ThreadPoolExecutor() as pool:
        outputs = pool.map(partial(tools.iree_compile, subject.source), flags.values())
        builds = {label: output.data for label, output in zip(flags, outputs, strict=True)}
    for uri, threads in (("local-sync", 1), ("local-task", program.target.cores)):
        session = session_for(model, threads)
        feeds = inputs_for(session, subject)
        modules = [
            build_comparison.Module(
                data, build_comparison.Invocation(program.function, list(feeds.values())), uri
            )
            for data in builds.values()
        ]
        gap = np.abs(modules[0].outputs()[0] - session.run(None, feeds)[0]).max()
        timers = [
            *(module.time for module in modules),
            partial(clock.wall_us, partial(session.run, None, feeds)),
        ]
        tuned, *others = sampling.interleave(timers, 1, 6e6)
        print(f"{uri}: {statistics.median(tuned) / 1000:.1f} ms, within {gap:.1e} of onnxruntime")
        for label, samples in zip([*list(builds)[1:], "onnxruntime"], others, strict=True):
            gain = sampling.speedup(samples, tuned)
            print(f"  {label}: {statistics.median(samples) / 1000:.1f} ms; {gain}", flush=True)

    call = build_comparison.Invocation(program.function, list(feeds.values()))
    usage = profile.profile(builds["default"], call, probe()[0])
    entries = bundle.read_manifest(exported.folder)["dispatches"]
    print_shares(
        program,
        {site.name: usage[site.name].total_us for site in program.sites if site.name in usage},
        {dispatch: facts["generator"] for dispatch, facts in entries.items()},
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("models", nargs="+", metavar="MODEL")
    parser.add_argument("--minutes", type=float, default=10, help="of tuning, for each model")
    parser.add_argument("--out", type=Path, help="keep the runs here")
    parser.add_argument(
        "--gpus", nargs="+", metavar="TARGET", help="only compile and export for these"
    )
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for name in arguments.models:
            out = arguments.out or Path(scratch)
            if arguments.gpus:
                without_a_card(name, arguments.gpus, out)
            else:
                benchmark(name, arguments.minutes, out)


if __name__ == "__main__":
    main()
