"""The `edgeadapt` command line. Each command calls a public function and prints the result."""

import click

import edgeadapt
from edgeadapt.cli import (
    collect,
    compare,
    demo,
    diagnose,
    evaluate,
    export,
    fit,
    fleet,
    label,
    train,
)
from edgeadapt_runtime.cli import commands as runtime_commands
from edgeadapt_runtime.cli.console import CommandGroup
from edgeadapt_runtime.cli.serve import serve
from edgeadapt_runtime.utils.progress import enable_progress_log

# These run for minutes, so they report progress even if stderr is a file or a pipe.
_LONG_COMMANDS = ("collect", "compare", "demo", "export", "fit", "train")


@click.group(
    cls=CommandGroup,
    context_settings={"help_option_names": ["-h", "--help"]},
    commands=[
        collect.collect,
        compare.compare,
        demo.demo,
        diagnose.diagnose,
        evaluate.evaluate,
        export.export,
        fit.fit,
        fleet.fleet,
        label.label,
        serve,
        train.train,
        runtime_commands.bench,
        runtime_commands.drift,
        runtime_commands.predict,
    ],
)
@click.version_option(edgeadapt.__version__)
@click.pass_context
def main(context: click.Context) -> None:
    """Adapt an image classifier to a new camera from a few labelled frames.

    \b
    Example:
      edgeadapt fit --support ./shots --model ./my-model
      edgeadapt export --deploy ./deploy
      edgeadapt eval --data ./test
    """
    if context.invoked_subcommand in _LONG_COMMANDS:
        context.with_resource(enable_progress_log())
