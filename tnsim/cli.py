"""The command line. It parses arguments and prints; imports wait until a command needs them."""

import contextlib
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

import tnsim
from tnsim.errors import InputError, StoppedError, TnsimError
from tnsim.runs import signals

app = typer.Typer(add_completion=False, no_args_is_help=True, rich_markup_mode=None, pretty_exceptions_enable=False)

ConfigPath = Annotated[Path, typer.Argument(metavar="CONFIG", help="A YAML file.")]
Out = Annotated[Path | None, typer.Option(metavar="DIR", help="The run's folder. [default: runs/<CONFIG's name>]")]
Sets = Annotated[list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="As in stages.0.bond_dim=6.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON, alone, on standard output.")]


@contextlib.contextmanager
def _exit_status() -> Iterator[None]:
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    try:
        yield
    except (TnsimError, OSError) as error:
        print(f"tnsim: {error}", file=sys.stderr)
        raise typer.Exit(2 if isinstance(error, InputError) else 75 if isinstance(error, StoppedError) else 1) from None


def _version(asked: bool) -> None:
    if asked:
        print(tnsim.__version__)
        raise typer.Exit


@app.callback()
def main(
    version: Annotated[bool, typer.Option("--version", callback=_version, help="Print the version.")] = False,
) -> None:
    """Quantum lattice models with tensor networks."""


@app.command()
def run(
    config: ConfigPath,
    out: Out = None,
    sets: Sets = None,
    as_json: Json = False,
    quiet: Annotated[bool, typer.Option("--quiet", help="Show no progress.")] = False,
) -> None:
    """Run a configuration, or resume it."""
    with signals.listening(kill_on_second_interrupt=True), _exit_status():
        from tnsim.runs.display import summary

        report = tnsim.run(config, out, sets or (), quiet)
        print(json.dumps(report) if as_json else summary(report))


@app.command()
def inspect(
    path: Annotated[Path, typer.Argument(help="A checkpoint, a state file or a run's folder.")], as_json: Json = False
) -> None:
    """Check a checkpoint, and say what it holds."""
    with _exit_status():
        import yaml

        from tnsim.runs.checkpoint import inspect_file

        facts = inspect_file(path)
        print(
            json.dumps(facts) if as_json else yaml.safe_dump(facts, sort_keys=False, default_flow_style=None, width=120)
        )
