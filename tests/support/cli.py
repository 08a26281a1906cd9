"""Run the `edgeadapt` command in the test's process."""

import json

from click.testing import CliRunner

from edgeadapt.cli import main


def run_cli(*arguments):
    return CliRunner().invoke(main, [str(item) for item in arguments], catch_exceptions=False)


def run_cli_json(*arguments):
    result = run_cli(*arguments, "--json")
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def run_cli_expecting_error(*arguments):
    """Return the stderr of a command that must fail with a one-line message."""
    result = run_cli(*arguments)
    assert result.exit_code == 1, result.output
    assert len(result.stderr[result.stderr.index("Error: ") :].splitlines()) == 1, result.stderr
    return result.stderr
