"""The command line: one file a verb. A verb imports what is heavy inside its function, so that --help is quick."""

import sys
from typing import Annotated

import typer

from edgerun import __version__
from edgerun.cli.bench import bench
from edgerun.cli.build import build
from edgerun.cli.calibrate import calibrate
from edgerun.cli.common import printable
from edgerun.cli.config import config
from edgerun.cli.demo import demo
from edgerun.cli.doctor import doctor
from edgerun.cli.eval import evaluate
from edgerun.cli.export import export
from edgerun.cli.inspect import inspect
from edgerun.cli.power import power
from edgerun.cli.process import logging_to_stderr, stopping_on_signals
from edgerun.cli.run import run
from edgerun.cli.train import train
from edgerun.cli.verify import verify
from edgerun.errors import CheckError, EdgerunError

EXIT_CHECK_FAILED = 1
EXIT_BAD_INPUT = 2

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
for verb in (demo, export, build, run, verify, inspect, bench, calibrate, power, train, evaluate, doctor, config):
    # Named after its file, and listed with its whole first sentence, which typer would cut at the line's end.
    app.command(verb.__module__.rpartition(".")[2], short_help=(verb.__doc__ or "").partition(". ")[0].rstrip("."))(
        verb
    )


@app.callback(invoke_without_command=True)
def options(version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False) -> None:
    """Run adaptive networks as one CUDA graph a frame, with gates set on the GPU."""
    if version:
        print(__version__)
        raise typer.Exit


def main() -> None:
    with logging_to_stderr():
        try:
            with stopping_on_signals():
                app(prog_name="edgerun")
        except (EdgerunError, OSError, MemoryError) as error:
            cause = f"out of memory ({error})" if isinstance(error, MemoryError) else str(error)
            print(f"error: {printable(cause, lines=True)}", file=sys.stderr)
            sys.exit(EXIT_CHECK_FAILED if isinstance(error, CheckError) else EXIT_BAD_INPUT)
