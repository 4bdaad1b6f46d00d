"""Stages that bring a linear layer's inputs into the order and the number type that its weights need."""

import numpy as np

from llms.backends.native.kernels.block_tiles import INPUT_BYTES
from llms.backends.native.kernels.compiler import stage_kernel
from llms.backends.native.kernels.functions import maximum, nearest
from llms.backends.native.kernels.machine import pointer, prefetch, record
from llms.backends.native.kernels.processor import CACHE_LINE, LANES
from llms.backends.native.kernels.tiles import GROUP, block_stride
from llms.backends.native.kernels.vector import (
    absolute,
    fma,
    lane_max,
    lane_numbers,
    lane_sum,
    load,
    splat,
    store,
    swap_pairs,
    where_less,
)

ROWS_PER_UNIT = 16

INPUTS = np.dtype(
    [
        ("source", np.intp),
        ("target", np.intp),
        ("blocks", np.intp),  # of the target
        ("order", np.intp),  # for `reorder`: each of the target's columns in the source, or -1 for padding
        ("groups", np.intp),  # as in `linear`: each expert has an order of its own
        ("row_scales", np.intp),  # for `round_to_int16`
        ("run_length", np.intp),  # these three for `round_to_int8`
        ("pair_limit", np.intp),  # what two neighbouring integers may add up to, or 0 for no limit
        ("sum_factor", np.intp),  # what each run's sum is multiplied by
    ]
)


@stage_kernel
def reorder(arguments: int, rows: int, unit: int, scratch: int) -> None:
    """A unit is one row, or one expert's rows."""
    stage, stride = record(arguments, INPUTS), block_stride(rows)
    expert, first, count = 0, unit, 1
    if stage.groups:
        entry = pointer(stage.groups, np.intp) + 3 * unit
        expert, first, count = entry[0], entry[1], entry[2]
    order = pointer(stage.order, np.intp) + expert * stage.blocks * LANES
    for row in range(first, first + count):
        source, target = (
            pointer(stage.source, np.float32) + row * LANES,
            pointer(stage.target, np.float32) + row * LANES,
        )
        for column in range(stage.blocks * LANES):
            block, lane = divmod(order[column], LANES)
            target[column // LANES * stride + column % LANES] = source[block * stride + lane] if block >= 0 else 0


@stage_kernel
def round_to_int16(arguments: int, rows: int, unit: int, scratch: int) -> None:
    """With a scale for each row. That loses far less than int8 weights do, and multiplies twice as fast as floats."""
    stage, stride = record(arguments, INPUTS), block_stride(rows)
    for row in range(unit * ROWS_PER_UNIT, min(rows, (unit + 1) * ROWS_PER_UNIT)):
        source, target = pointer(stage.source, np.float32) + row * LANES, pointer(stage.target, np.int16) + row * GROUP
        largest, not_finite = splat(1e-30), splat(0)
        for block in range(stage.blocks):
            value = load(source + block * stride)
            largest, not_finite = maximum(largest, absolute(value)), fma(value, 0, not_finite)
        scale = lane_max(largest) / 32767
        # Integers have no NaN, so the scale carries it.
        pointer(stage.row_scales, np.float32)[row] = scale + lane_sum(not_finite)
        for block in range(stage.blocks):
            group, column = divmod(block * LANES, GROUP)
            store(target + group * (stride // LANES * GROUP) + column, load(source + block * stride) * (1 / scale))


@stage_kernel
def round_to_int8(arguments: int, rows: int, unit: int, scratch: int) -> None:
    """With a scale for each group, so that an outlier coarsens only its neighbours."""
    stage, stride = record(arguments, INPUTS), block_stride(rows)
    group_bytes = GROUP // LANES * stride * 4
    pair_factor = np.float32(127 / (stage.pair_limit - 1))  # rounding may add a half to each of the two
    for group in range(stage.blocks * LANES // GROUP):
        for row in range(unit * ROWS_PER_UNIT, min(rows, (unit + 1) * ROWS_PER_UNIT)):
            start = stage.source + group * group_bytes + row * LANES * 4
            # Another core wrote half of these, and groups lie too far apart for the processor to foresee.
            prefetch(start + group_bytes)
            prefetch(start + group_bytes + (CACHE_LINE if LANES == GROUP else stride * 4))
            source = pointer(start, np.float32)
            target = stage.target + (group * (stride // LANES) + row) * INPUT_BYTES
            largest = splat(1e-20)
            for block in range(GROUP // LANES):
                value = load(source + block * stride)
                largest = maximum(largest, absolute(value))
                if stage.pair_limit:
                    largest = maximum(largest, absolute(value + swap_pairs(value)) * pair_factor)
            top, total, first_half = lane_max(largest), splat(0), splat(0)
            for block in range(GROUP // LANES):
                # Integers have no NaN, but these sums carry it.
                rounded = nearest(load(source + block * stride) * (np.float32(127) / top))
                store(pointer(target, np.int8) + block * LANES, rounded)
                total += rounded
                first_half += where_less(lane_numbers(), GROUP // 2 - block * LANES, rounded, 0)
            factors, scale = pointer(target + GROUP, np.float32), top * np.float32(1 / 127)
            factors[0], sum_scale = scale, scale * np.float32(stage.sum_factor)
            if stage.run_length == GROUP:
                factors[1] = sum_scale * lane_sum(total)
            else:
                factors[1], factors[2] = sum_scale * lane_sum(first_half), sum_scale * lane_sum(total - first_half)
