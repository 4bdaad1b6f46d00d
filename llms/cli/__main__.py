"""Starts the command. Its imports take a moment, in which Ctrl+C should print no traceback either."""

import signal
import sys


def run() -> None:
    try:
        from llms.cli.main import main

        main(prog_name="tabstop")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


if __name__ == "__main__":
    run()
