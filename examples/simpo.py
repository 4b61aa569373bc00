"""A preference loss that instep does not have: SimPO (Meng et al., 2024).

python examples/simpo.py MODEL pairs.jsonl runs/simpo
"""

import sys

import torch.nn.functional as F

import instep

SCALE, MARGIN = 2.0, 0.5


def simpo(log_probs, reference, lengths):
    """Each argument is (pairs, 2), the chosen reply first. Gives a loss for each pair."""
    chosen, rejected = (SCALE * log_probs / lengths).unbind(1)
    return -F.logsigmoid(chosen - rejected - MARGIN)


model, data, out = sys.argv[1:]
finished = instep.dpo(model=model, data=data, out=out, loss=simpo)
print(f"The model is in {finished.model}.")
