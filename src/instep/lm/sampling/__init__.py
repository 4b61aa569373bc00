"""Sample replies from a model's training weights. A reply depends on its request, and not on who shares its batch."""

from instep.lm.sampling.interface import Reply, Request, Sampling
from instep.lm.sampling.sampler import Sampler, make_sampler

__all__ = ["Reply", "Request", "Sampler", "Sampling", "make_sampler"]
