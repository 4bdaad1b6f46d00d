"""The threads that run stages. They sleep whenever the model is idle."""

import threading
from typing import Any

import numpy as np
from numpy.typing import NDArray

from llms.backends.native.kernels.dispatch import BOARD_CELLS, help_out, run_stages
from llms.backends.native.memory import Arena, address


class Pool:
    """`threads` counts the caller of `run`. Callers take turns."""

    def __init__(self, threads: int, scratch_bytes: int) -> None:
        self.threads, self._in_use = threads, threading.Lock()
        help_out.compile("(int64, int64)")
        self._start(scratch_bytes)

    def run(self, stages: NDArray[Any], rows: int) -> None:
        with self._in_use:
            for alarm in self._alarms:
                if not alarm.is_set():
                    alarm.set()
            run_stages(self._board, address(stages), rows, self._scratch)

    def reserve(self, scratch_bytes: int) -> None:
        """For another model that is to use these threads."""
        with self._in_use:
            if scratch_bytes > self.scratch_bytes:
                self.close()
                self._start(scratch_bytes)

    def close(self) -> None:
        self._closed = True
        for alarm, helper in zip(self._alarms, self._helpers, strict=True):
            alarm.set()
            helper.join()

    def _start(self, scratch_bytes: int) -> None:
        self.scratch_bytes, self._arena, self._closed = scratch_bytes, Arena(), False
        self._board = address(self._arena.zeros((BOARD_CELLS,), np.int64))
        self._scratch, *theirs = (address(self._arena.zeros((scratch_bytes,), np.uint8)) for _ in range(self.threads))
        self._alarms = [threading.Event() for _ in theirs]
        self._helpers = [
            threading.Thread(target=self._help, args=own, name="tabstop-kernels", daemon=True)
            for own in zip(self._alarms, theirs, strict=True)
        ]
        for helper in self._helpers:
            helper.start()

    def _help(self, alarm: threading.Event, scratch: int) -> None:
        while not self._closed:
            alarm.wait()
            alarm.clear()  # first, or a step that begins while this thread waits for the GIL would not wake it
            help_out(self._board, scratch)
