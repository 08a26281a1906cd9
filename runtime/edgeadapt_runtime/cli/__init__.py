"""The `edgeadapt-runtime` command line."""

import click

from edgeadapt_runtime import __version__
from edgeadapt_runtime.cli.commands import bench, build, check, drift, predict
from edgeadapt_runtime.cli.console import CommandGroup
from edgeadapt_runtime.cli.serve import serve


@click.group(
    cls=CommandGroup,
    commands=[predict, serve, drift, bench, check, build],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(__version__)
def main() -> None:
    """Serve an edgeadapt bundle.

    \b
    Example:
      edgeadapt-runtime predict ./deploy frame.jpg
    """
