"""The command line: parse, call the library, print.

Commands import the library when they run, so that `--help` does not wait for PyTorch.
"""

import gc
import io
import logging
import os
import sys
import traceback
from pathlib import Path
from typing import Annotated

import typer

import principals
from principals.cli import audit, bench, evaluate, fit, leak, model, score, serve
from principals.cli.common import BAD_INPUT, GroupedHelp
from principals.errors import PrincipalsError
from principals.support.text import plain
from principals.support.urls import is_url, without_secrets

CRASHED, PIPE_CLOSED = 70, 141  # as sysexits.h and the shells have them; 1 means "flagged"

app = typer.Typer(
    help="One-class novelty detection that holds up under attack.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
app.command(cls=GroupedHelp)(fit.fit)
for command in (
    *(score.score, evaluate.evaluate, model.update, model.calibrate, serve.serve, audit.audit),
    *(model.info, model.export, fit.demo, bench.bench),
):
    app.command()(command)
app.add_typer(leak.app, name="leak")


def _version(asked: bool) -> None:
    if asked:
        print(principals.__version__)
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_version, is_eager=True)] = False,
) -> None:
    pass


class _Messages(logging.Handler):
    """A URL that was typed where a path belongs is quoted without its password."""

    def __init__(self, arguments: list[str]) -> None:
        super().__init__()
        self.urls = list(filter(is_url, arguments))

    def emit(self, record: logging.LogRecord) -> None:
        text = record.getMessage()
        for url in self.urls:
            shown = without_secrets(url)
            text = text.replace(url, shown).replace(str(Path(url)), shown)
        print(plain(text), file=sys.stderr)


def main(arguments: list[str] | None = None) -> None:
    """Run one command, and turn what a user can fix into one line."""
    log, handler = logging.getLogger("principals"), _Messages(arguments or sys.argv[1:])
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        app(arguments, prog_name="principals")
    except SystemExit as stop:
        if isinstance(stop.__context__, BrokenPipeError):  # which Typer and Rich turn into 1
            raise stop.__context__ from None
        raise
    except (PrincipalsError, OSError) as error:
        log.error("error: %s", error)
        sys.exit(BAD_INPUT)
    finally:
        log.removeHandler(handler)


def run() -> None:
    """`main` in a process of its own, where collecting PyTorch's many objects is wasted time."""
    gc.set_threshold(100_000)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for names that it cannot encode
    try:
        try:
            main()
        finally:
            print(end="", flush=True)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or Python's last flush would fail too
        sys.exit(PIPE_CLOSED)
    except Exception:
        traceback.print_exc()
        sys.exit(CRASHED)
    finally:
        # Training and export load PyTorch's compiler, whose extensions report a leak if they are
        # not collected at exit. Such commands are long, so they would gain little.
        if "torch._dynamo" not in sys.modules:
            gc.freeze()
