"""An editor whose `tabstop lsp` is forked from a process that has made its imports, which take most of a short test."""

import multiprocessing
import os
import sys

from llms.cli.__main__ import run
from tests.lsp.editor import Editor

_FORKS = multiprocessing.get_context("forkserver")
# A child runs the parent's main script again, which imports pytest.
_FORKS.set_forkserver_preload([__name__, "llms.cli.main", "llms.lsp.protocol", "pytest"])


def _run_command(arguments, folder, env, stdin, stdout):
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(env)
    for number, pipe in enumerate((stdin, stdout)):
        os.dup2(pipe.fileno(), number)
    sys.argv[1:], sys.stdin = arguments, os.fdopen(0)
    run()


def _as_file(pipe, mode):
    with pipe:
        return os.fdopen(os.dup(pipe.fileno()), mode)


class _Fork:
    """As much of `subprocess.Popen` as an editor uses."""

    def __init__(self, arguments, folder, env):
        (stdin, to_child), (from_child, stdout) = _FORKS.Pipe(duplex=False), _FORKS.Pipe(duplex=False)
        self._child = _FORKS.Process(target=_run_command, args=(arguments, folder, env, stdin, stdout), daemon=True)
        with stdin, stdout:
            self._child.start()
        self.stdin, self.stdout = _as_file(to_child, "wb"), _as_file(from_child, "rb")

    def poll(self):
        return self._child.exitcode

    def wait(self, seconds):
        self._child.join(seconds)
        assert self.poll() is not None, "the language server did not end"


class ForkedEditor(Editor):
    def _start(self, program, arguments, folder, env):
        assert not program, "a fork runs this checkout"
        return _Fork(arguments, folder, env)
