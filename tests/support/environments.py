"""Virtual environments for other Python versions."""

import os
import shutil
import subprocess

import pytest


def create_empty_environment(version, directory):
    """Return the interpreter of a new environment, or skip if Python `version` is absent."""
    command = [f"python{version}", "-m", "venv", "--without-pip", directory]
    environment = os.environ | {"PYENV_VERSION": version}
    if not shutil.which(command[0]) or subprocess.run(command, env=environment).returncode:
        pytest.skip(f"needs Python {version}")
    return directory / "bin" / "python"
