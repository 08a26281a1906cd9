"""Run Python code in a child process."""

import subprocess
import sys


def start_python_process(code: str, *arguments: object) -> "subprocess.Popen[bytes]":
    """Start `python -c code` with this process's `sys.path`, and stdin, stdout and stderr piped."""
    program = f"import sys; sys.path[:] = {[str(entry) for entry in sys.path]!r}\n{code}"
    command = [sys.executable, "-c", program, *map(str, arguments)]
    pipe = subprocess.PIPE
    return subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe)


def parse_last_error(stderr: bytes) -> str:
    """Return the message of the exception that terminated a Python process."""
    last_line = stderr.decode(errors="replace").strip().rpartition("\n")[2]
    return last_line.partition(": ")[2] or last_line or "the process exited with no message"
