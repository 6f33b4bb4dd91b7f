"""The command line, in this process."""

import pytest

from trialhead._cli import app


@pytest.fixture
def command(capsys):
    """Returns the exit status, and what was printed to stdout and stderr."""

    def command(*arguments):
        capsys.readouterr()
        return app.run(list(map(str, arguments))), *capsys.readouterr()

    return command
