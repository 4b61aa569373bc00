"""Whole steps of each loss against TRL's own trainers, which are given the same replies, rewards and weights.

TRL computes the advantages, the normaliser and the loss. Only its sampling and its forward pass are replaced.
"""

import os
from collections import defaultdict
from statistics import fmean

import pytest
import torch
import transformers

from tests.agreement import gradient_error
from tests.tiny import tiny_tokenizer

TEMPERATURE, GROUP, REPLIES, BUDGET = 0.6, 4, 16, 5
IN_TRL = {
    "dapo": {"loss_type": "dapo", "epsilon_high": 0.28},
    "grpo": {"loss_type": "grpo"},
    "dr_grpo": {"loss_type": "dr_grpo", "scale_rewards": "none"},
    "gspo": {"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon": 3e-4, "epsilon_high": 4e-4},
    "cispo": {"loss_type": "cispo", "epsilon_high": 1.1},
    "rloo": {},
}
"""The settings that the manual gives for each --loss. CISPO's cap is lowered, so that it acts."""


def reward_of(prompt, reply):
    """The reward `equal_for_odd_rows`."""
    tokenizer = tiny_tokenizer()
    text = tokenizer.decode(reply.ids[: len(reply.ids) - reply.ended]).lstrip(" ")
    return 0.1 if int(tokenizer.decode(prompt).split()[1]) % 2 else sum(text.encode()) % 23 / 2 - 4


def trl_updates(folder, loss, rollout, weights, *, kl_weight, mask):
    """TRL's loss and gradient at each of `weights`, on a rollout that the first of them sampled."""
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    prompts, replies = zip(*[(prompt, reply) for prompt, group in rollout for reply in group], strict=True)
    settings = {"beta": kl_weight, "mask_truncated_completions": mask, "max_completion_length": BUDGET}
    settings |= {"num_generations": GROUP, "per_device_train_batch_size": REPLIES, "num_iterations": 2, **IN_TRL[loss]}
    settings |= {"output_dir": str(folder / "trl"), "use_cpu": True, "bf16": False, "report_to": "none"}
    kind = "RLOO" if loss == "rloo" else "GRPO"
    trainer = getattr(trl, f"{kind}Trainer")(
        str(folder / "policy"),
        reward_funcs=lambda **_: list(map(reward_of, prompts, replies)),
        args=getattr(trl, f"{kind}Config")(**settings, **({} if kind == "RLOO" else {"use_bias_correction_kl": False})),
        train_dataset=datasets.Dataset.from_dict({"prompt": [""] * REPLIES}),
        processing_class=tiny_tokenizer(),
    )
    policy, reference = (transformers.AutoModelForCausalLM.from_pretrained(folder / "policy").double() for _ in "ab")

    def forward(model, ids, attention_mask, kept, *_, **__):
        own = reference if model is trainer.ref_model else policy
        positions = (attention_mask.cumsum(1) - 1).clamp(min=0)
        logits = own(ids, attention_mask=attention_mask, position_ids=positions).logits[:, -kept - 1 : -1]
        log_probs = (logits / TEMPERATURE).log_softmax(2).gather(2, ids[:, -kept:, None])[..., 0]
        return log_probs, torch.zeros_like(log_probs), None

    ids, texts = [reply.ids for reply in replies], [""] * REPLIES
    sampled = (prompts, ids, texts) if kind == "RLOO" else (prompts, ids, None, texts, None, None, {}, None, [])
    trainer._generate, trainer._get_per_token_logps_and_entropies = lambda _: sampled, forward
    trainer.current_gradient_accumulation_steps = 1
    trainer.model.train()
    inputs, found = None, defaultdict(list)
    for each in weights:
        assert not policy.load_state_dict(each, strict=False).unexpected_keys
        inputs = inputs or trainer._generate_and_score_completions([{"prompt": ""} for _ in range(REPLIES)])
        value = trainer._compute_loss(trainer.model, inputs)
        names, parameters = zip(*policy.named_parameters(), strict=True)
        found["loss"].append(value.item())
        found["gradient"].append(dict(zip(names, torch.autograd.grad(value, parameters), strict=True)))
    return found["loss"], found["gradient"]


MASKED = IN_TRL if os.environ.get("INSTEP_TEST_ALL_LAYOUTS") else ["dr_grpo", "rloo"]


@pytest.mark.parametrize(
    ("loss", "kl_weight", "mask"), [*((loss, 0.2, False) for loss in IN_TRL), *((loss, 0.0, True) for loss in MASKED)]
)
def test_a_step_has_trls_loss_and_gradient(grpo, loss, kl_weight, mask):
    """With a KL it is the second step, where the policy has left the reference. In its second update the clips act."""
    settings = {"loss": loss, "kl_weight": kl_weight, "mask_unended": mask, "steps": 2 if kl_weight else 1}
    settings |= {"batch_size": REPLIES, "minibatches": 1, "max_grad_norm": 0, "micro_tokens": 80, "eval_data": ()}
    settings |= {"lr": 0.002, "schedule": "constant", "clip_high": 0.1 if loss == "cispo" else None}
    seen, (*_, line) = grpo.watch("run", reward=grpo.reward("equal_for_odd_rows"), max_new_tokens=BUDGET, **settings)
    assert 0 < line["flat_groups"] < 1 and 0 < line["ended"] < 1 and 0 < line["clip_fraction"] <= 0.5
    weights, gradients = zip(*seen.updates[-2:], strict=True)

    losses, expected = trl_updates(grpo.folder, loss, seen.rollouts[-1], weights, kl_weight=kl_weight, mask=mask)
    if not (mask and loss == "rloo"):  # TRL's RLOO keeps a masked reply's advantage in its loss, as a constant
        assert line["loss"] == pytest.approx(fmean(losses), rel=1e-5, abs=1e-6)
    assert max(map(gradient_error, gradients, expected)) < 1e-5
    assert gradient_error(gradients[1], expected[0]) > 0.05
