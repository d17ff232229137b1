"""Running ``harness``."""

import sys

from click.testing import CliRunner

from harness.cli import main

# -P: the installed package, not a checkout in the working folder
HARNESS = [sys.executable, "-P", "-m", "harness"]


def harness(*arguments, status=0, stdin=None):
    """Run a command in this process. A traceback fails the test."""
    result = CliRunner().invoke(main, list(map(str, arguments)), stdin, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result
