"""The `simd` command. Each command imports what it needs, so that `simd ps` starts quickly."""

from typing import Annotated

import typer

from simd.cli import diagnostics, instances, jobs, run, serve, service
from simd.cli.common import reports_errors
from simd_client import __version__

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"simd {__version__}")
        raise typer.Exit


@app.callback()
def _main(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Runs robot simulators, and serves each as a Gymnasium env."""


for _command in (
    serve.serve,
    diagnostics.demo,
    diagnostics.doctor,
    diagnostics.check,
    diagnostics.replay,
    jobs.compare,
    serve.token,
    instances.spawn,
    instances.ps,
    instances.status,
    instances.top,
    instances.events,
    instances.logs,
    instances.snapshot,
    instances.restart,
    instances.kill,
    jobs.demos,
    service.install_service,
):
    app.command()(reports_errors(_command))
app.command(context_settings=run.SETTINGS, add_help_option=False)(reports_errors(run.run))
