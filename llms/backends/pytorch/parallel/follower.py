"""A process that holds its share of a model, and does what the leader's backend is asked to do."""

import contextlib
import logging
from collections.abc import Callable

import attrs
import torch

from configs.errors import ModelError
from configs.settings import Settings
from llms.backends.pytorch.parallel import shards
from llms.backends.pytorch.parallel.group import Group, local_rank
from llms.backends.pytorch.parallel.meeting import Seat
from llms.backends.stored import StoredModel

logger = logging.getLogger("tabstop")


def follow(stored: StoredModel, settings: Settings, seat: Seat, on_break: Callable[[], None]) -> None:
    """Returns when the leader closes the model. `on_break` must end the process, which may be stuck in a collective."""
    device = seat.store.get("device").decode()
    shards.require_devices(device, local_rank() + 1)
    group = Group(seat, device)
    group.on_break = on_break
    try:
        settings = attrs.evolve(settings, **group.broadcast())
        with contextlib.closing(shards.load_shard(stored, device, settings, group)) as shard, torch.inference_mode():
            torch.set_num_threads(shard.torch_threads)
            logger.info("Process %d of %d is ready.", seat.rank, seat.size)
            while calls := group.broadcast():
                for method, arguments in calls:
                    getattr(shard, method)(*arguments)
    except RuntimeError as error:
        reason = str(error).partition("\n")[0][:200]
        raise ModelError(f"Process {seat.rank} of tensor_parallel cannot go on ({reason}).") from error
    group.close()
