"""Runs a list of stages on several threads.

A stage is split into units of work. Threads claim them from one counter, and whoever finishes the last offers the next
stage. Nobody waits for a thread that holds no unit, so a core taken by another program costs only that core's share.
"""

import numpy as np

from llms.backends.native.kernels.compiler import entry_point, kernel
from llms.backends.native.kernels.machine import (
    Pointer,
    atomic_increment,
    atomic_load,
    atomic_store,
    call,
    compare_and_swap,
    pause,
    pointer,
    record,
    yield_core,
)

# A stage has `strips * ceil(rows * items_per_row / items_per_unit)` units. A kernel of 0 ends the list.
# Its rows are those of the step times `copies`, which is above 1 where each token has a row for each of its experts.
STAGE = np.dtype(
    [(name, np.intp) for name in ("kernel", "arguments", "copies", "strips", "items_per_row", "items_per_unit")]
)
_STAGE_BYTES = STAGE.itemsize

# The cells of the board that threads share. The first three count units and never go back,
# so a thread that was away for a while cannot claim a unit of a stage that is over.
BOARD_CELLS = 8
_OFFERED, _CLAIMED, _FINISHED, _FIRST_UNIT, _STAGE, _ROWS, _RUNNING = range(7)

_SPINS_PER_YIELD = 256
_UNITS_PER_YIELD = 32
# A few milliseconds: longer than the engine needs between two steps.
_SPINS_BEFORE_SLEEP = 100_000


@kernel
def _offer(board: Pointer, address: int) -> None:
    stage = record(address, STAGE)
    if not stage.kernel:
        atomic_store(board + _RUNNING, 0)
        return
    items = board[_ROWS] * stage.copies * stage.items_per_row
    units = stage.strips * ((items + stage.items_per_unit - 1) // stage.items_per_unit)
    board[_STAGE], board[_FIRST_UNIT] = address, board[_OFFERED]
    atomic_store(board + _OFFERED, board[_OFFERED] + units)


@kernel
def _do_a_unit(board: Pointer, scratch: int) -> bool:
    ticket, offered = atomic_load(board + _CLAIMED), atomic_load(board + _OFFERED)
    if ticket >= offered or not compare_and_swap(board + _CLAIMED, ticket, ticket + 1):
        return False
    address = board[_STAGE]
    stage = record(address, STAGE)
    call(stage.kernel, stage.arguments, board[_ROWS] * stage.copies, ticket - board[_FIRST_UNIT], scratch)
    if atomic_increment(board + _FINISHED) == offered:
        _offer(board, address + _STAGE_BYTES)
    return True


@kernel
def _wait(spins: int) -> int:
    pause()
    if spins % _SPINS_PER_YIELD == _SPINS_PER_YIELD - 1:
        yield_core()
    return spins + 1


@entry_point
def run_stages(board_address: int, stages: int, rows: int, scratch: int) -> None:
    """Returns when every stage is done. The caller takes units too, so it needs no helper."""
    board = pointer(board_address, np.int64)
    board[_ROWS], board[_RUNNING] = rows, 1
    _offer(board, stages)
    spins = 0
    while atomic_load(board + _RUNNING):
        spins = 0 if _do_a_unit(board, scratch) else _wait(spins)


@entry_point
def help_out(board_address: int, scratch: int) -> None:
    """Takes units, and returns when there have been none for a while."""
    board = pointer(board_address, np.int64)
    spins = units = 0
    while spins < _SPINS_BEFORE_SLEEP or atomic_load(board + _RUNNING):
        if not _do_a_unit(board, scratch):
            spins = _wait(spins)
            continue
        spins, units = 0, units + 1
        if units % _UNITS_PER_YIELD == 0:
            # If another program wants this core, it should get it now, and not in the middle of a unit.
            yield_core()
