"""`llms.engine.cutoffs` for many rows at once. `p` is [row][token], and each setting is [row][1].

A token that an earlier cutoff removed stays in place, with a probability of zero.
"""

from collections.abc import Callable

import torch
from torch import Tensor


def top_k(p: Tensor, count: Tensor) -> Tensor:
    last = count.clamp(1, p.shape[1]).long() - 1
    return p >= p.sort(descending=True).values.gather(1, last)


def top_p(p: Tensor, mass: Tensor) -> Tensor:
    ordered = p.sort(descending=True).values
    return p >= _where_mass_is_reached(ordered, ordered, mass)


def min_p(p: Tensor, share: Tensor) -> Tensor:
    return _at_least(p, share * _highest(p))


def typical_p(p: Tensor, mass: Tensor) -> Tensor:
    distance = (_surprise(p) - _entropy(p)).abs()
    ordered, order = distance.sort()
    return distance <= _where_mass_is_reached(ordered, p.gather(1, order), mass)


def epsilon_cutoff(p: Tensor, epsilon: Tensor) -> Tensor:
    return _at_least(p, epsilon)


def eta_cutoff(p: Tensor, eta: Tensor) -> Tensor:
    return _at_least(p, torch.minimum(eta, eta.sqrt() * torch.exp(-_entropy(p))))


def top_a(p: Tensor, factor: Tensor) -> Tensor:
    return _at_least(p, factor * _highest(p) ** 2)


def _highest(p: Tensor) -> Tensor:
    return p.amax(1, keepdim=True)


def _at_least(p: Tensor, floor: Tensor) -> Tensor:
    return p >= torch.minimum(floor.to(p.dtype), _highest(p))


def _where_mass_is_reached(values: Tensor, p: Tensor, mass: Tensor) -> Tensor:
    short_of_it = (p.cumsum(1, dtype=mass.dtype) < mass).sum(1, keepdim=True)
    return values.gather(1, short_of_it.clamp(max=p.shape[1] - 1))


def _surprise(p: Tensor) -> Tensor:
    return -p.clamp(min=torch.finfo(p.dtype).tiny).log()


def _entropy(p: Tensor) -> Tensor:
    return (p * _surprise(p)).sum(1, keepdim=True)


# By the names of their options, in the order in which they apply.
CUTOFFS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    cut.__name__: cut for cut in (top_k, top_p, min_p, typical_p, epsilon_cutoff, eta_cutoff, top_a)
}
