"""The command line's arguments and exit status. It imports little, so that `--help` is quick."""

import argparse
import os
import signal
import sys
from collections.abc import Sequence

import tilefarm
from tilefarm.errors import InputError, TilefarmError

EXAMPLES = """\
examples:
  tilefarm run --example mlp
  tilefarm best runs/mlp
  tilefarm export runs/mlp -o tuned
  tilefarm compile tuned/cpu model.mlir -o model.vmfb

exit status: 0 done, 2 bad input, 130 interrupted, 1 anything else"""


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="tilefarm",
        description="Finds the fastest correct kernel for each dispatch of an IREE program.",
        epilog=EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"tilefarm {tilefarm.__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, text: str, *takes: str) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=text, description=text, allow_abbrev=False)
        if "sweep" in takes:
            source = sub.add_mutually_exclusive_group(required=True)
            source.add_argument("sweep", nargs="?", metavar="SWEEP.yaml")
            source.add_argument("--example", metavar="NAME", help="a sweep that tilefarm ships")
        if "run" in takes:
            sub.add_argument("run", metavar="DIR", help="a run's folder")
        if "address" in takes:
            sub.add_argument("--address", metavar="RAY", help="a Ray cluster, as HOST:PORT or auto")
        if "format" in takes:
            sub.add_argument("--format", choices=["table", "csv", "json"], default="table")
        return sub

    run = command("run", "tune a program, or go on with a sweep that stopped", "sweep", "address")
    run.add_argument("--out", metavar="DIR", help="the run's folder (default: runs/NAME)")
    run.add_argument("--trials", type=int, metavar="N", help="trials per study, with the baseline")

    command(
        "check", "validate a sweep; list its dispatches, spaces and devices", "sweep", "address"
    )

    extract = command("extract", "write the dispatches, for use without IREE", "sweep", "address")
    extract.add_argument("-o", "--out", required=True, metavar="FILE.json")

    command("devices", "list the devices that can time kernels", "address")
    command("trials", "print every trial of a run", "run", "format")
    command("best", "print each study's winner and speed-up", "run", "format")

    show = command("show", "print a trial's code", "run")
    show.add_argument("trial", type=int, metavar="TRIAL")
    show.add_argument("--emit", choices=["llvm", "asm"], default="asm")

    export = command("export", "write a run's winners for IREE, and prove them", "run", "address")
    export.add_argument("-o", "--out", required=True, metavar="OUT")
    export.add_argument("--format", choices=["iree"], default="iree")
    export.add_argument("--target", help="only this target")
    export.add_argument("--card", help="this card's winners, where a target has several cards")
    export.add_argument("--size", help="this size's winners, as in D=16")
    export.add_argument(
        "--trial", type=int, action="append", default=[], metavar="ID", help="use this trial"
    )

    build = command("compile", "compile a program with an export that was made for it")
    build.add_argument("export", metavar="OUT/TARGET")
    build.add_argument("input", metavar="INPUT")
    build.add_argument("-o", "--out", required=True, metavar="FILE.vmfb")

    verify = command("verify", "say whether an export still applies to its program")
    verify.add_argument("export", metavar="OUT")
    verify.add_argument("--input", help="the program, if it is no longer where it was tuned")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        from tilefarm.tuner import commands

        getattr(commands, arguments.command)(arguments)
        sys.stdout.flush()
    except KeyboardInterrupt:
        again = " The same command goes on from here." if arguments.command == "run" else ""
        print(f"tilefarm: interrupted.{again}", file=sys.stderr)
        return 128 + signal.SIGINT
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (TilefarmError, OSError) as error:
        print(f"tilefarm: {error}", file=sys.stderr)
        bad_path = FileNotFoundError | FileExistsError | NotADirectoryError | IsADirectoryError
        return 2 if isinstance(error, InputError | bad_path) else 1
    return 0
