"""What each command does. Data goes to standard output, and everything else to standard error."""

import shlex
import sys
from argparse import Namespace
from pathlib import Path

from tilefarm.errors import TilefarmError
from tilefarm.tuner import api, display, ranking, sweep_file
from tilefarm.tuner.ray_farm import farm_for_short_work


def _sweep(arguments: Namespace) -> Path:
    return sweep_file.example(arguments.example) if arguments.example else Path(arguments.sweep)


def _say(text: str) -> None:
    print(text, file=sys.stderr)


def run(arguments: Namespace) -> None:
    done = api.run(
        _sweep(arguments), arguments.out, address=arguments.address, trials=arguments.trials
    )
    display.best(done.best())
    _say(f"\nNext: tilefarm export {shlex.quote(str(done.folder))} -o tuned")


def check(arguments: Namespace) -> None:
    with farm_for_short_work(arguments.address) as farm:
        planned = api.make_plan(_sweep(arguments), farm)
        display.plan(planned)
        for found in ranking.rank(planned, farm):
            display.ranking(found)


def extract(arguments: Namespace) -> None:
    api.extract(_sweep(arguments), arguments.out, address=arguments.address)


def devices(arguments: Namespace) -> None:
    with farm_for_short_work(arguments.address) as farm:
        display.devices(farm.discover())
        for problem in farm.problems:
            _say(problem)


def trials(arguments: Namespace) -> None:
    table = api.open(arguments.run).trials()
    display.trials(table) if arguments.format == "table" else display.data(table, arguments.format)


def best(arguments: Namespace) -> None:
    table = api.open(arguments.run).best()
    display.best(table) if arguments.format == "table" else display.data(table, arguments.format)


def show(arguments: Namespace) -> None:
    print(api.open(arguments.run).show(arguments.trial, arguments.emit), end="")


def export(arguments: Namespace) -> None:
    exports = api.open(arguments.run).export(
        arguments.out,
        target=arguments.target,
        card=arguments.card,
        size=arguments.size,
        trials=arguments.trial,
        address=arguments.address,
    )
    for exported in exports:
        display.exported(exported)


def compile(arguments: Namespace) -> None:
    api.compile(arguments.export, arguments.input, arguments.out)


def verify(arguments: Namespace) -> None:
    verdicts = api.verify(arguments.export, arguments.input)
    for verdict in verdicts:
        print(f"{verdict.folder}: {verdict.problem or f'all {verdict.entries} entries apply'}")
        for dispatch, reason in verdict.stale.items():
            print(f"  {dispatch} no longer applies: {reason}")
    if any(verdict.problem for verdict in verdicts):
        raise TilefarmError(f"{arguments.export} is out of date")
