"""The list of commands, and how their errors become exit statuses."""

from __future__ import annotations

import io
import os
import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from trialhead._cli import (
    checkpoints,
    clean,
    dashboard,
    demo,
    doctor,
    logs,
    profile,
    report,
    runs,
    status,
    steer,
    sweep,
    timeline,
    why,
)
from trialhead._cli import run as run_script
from trialhead._cli.common import BadInputError, complain, say_no_run
from trialhead._model.errors import NotARunError, TrialheadError
from trialhead._model.version import VERSION

BAD_INPUT = 2

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
app.command()(demo.demo)
app.command(cls=sweep.SweepCommand)(sweep.sweep)
app.command("list")(runs.list_runs)
app.command()(runs.compare)
app.command()(status.status)
app.command()(why.why)
app.command()(steer.stop)
app.command()(steer.pause)
app.command()(steer.resume)
app.command()(steer.add)
app.command("set")(steer.set_limits)
app.command()(logs.logs)
app.command()(checkpoints.checkpoints)
app.command()(clean.clean)
app.command()(timeline.timeline)
app.command()(doctor.doctor)
app.command()(profile.profile)
app.command()(dashboard.dashboard)
app.command()(report.report)
app.command(context_settings=run_script.SETTINGS)(run_script.run)


@app.callback(invoke_without_command=True)
def _root(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """Look into a run, or steer a live one. RUN is its folder or URI: storage_path/name."""
    if version or context.invoked_subcommand is None:
        print(f"trialhead {VERSION}" if version else context.get_help())
        raise typer.Exit


def run(arguments: Sequence[str] | None = None) -> int:
    """Returns the exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        exit_status = app(args=arguments, prog_name="trialhead", standalone_mode=False)
        sys.stdout.flush()
    except BrokenPipeError:  # As in `trialhead logs RUN | head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except typer.Abort:
        return 130
    except TrialheadError as error:
        cause = error.__cause__ if isinstance(error, BadInputError) else error
        complain(say_no_run(cause) if isinstance(cause, NotARunError) else str(error))
        return BAD_INPUT
    except Exception as error:
        # A usage error. Its class is click's or typer's own, depending on typer's version.
        if not hasattr(error, "format_message"):
            raise
        command = getattr(getattr(error, "ctx", None), "command_path", "trialhead")
        complain(f"{error.format_message()} See `{command} --help`.")
        return BAD_INPUT
    return exit_status if isinstance(exit_status, int) else 0
