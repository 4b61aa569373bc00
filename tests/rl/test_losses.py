"""Each formula against numbers worked out by hand, and whole steps against plain loops over transformers' models."""

import math
import statistics
from unittest.mock import patch

import pytest
import torch
import transformers

from instep.recipes.online import base, grpo, ppo
from instep.recipes.online.policy_loss import policy_sums
from instep.rl import losses
from tests.agreement import gradient_error
from tests.rl.kit import save_reward_model, watched
from tests.tiny import tiny_tokenizer, write_rows

T = torch.tensor
TEMPERATURE = 0.6


def test_gae_by_hand():
    rewards = losses.token_rewards(2.0, T([0.5, -1.0, 1.0]), 0.1)
    assert rewards.tolist() == pytest.approx([-0.05, 0.1, 1.9])
    values = T([1.0, 0.5, 2.0])
    # The deltas are -0.05 + 0.45 - 1 = -0.6, then 0.1 + 1.8 - 0.5 = 1.4, then 1.9 - 2 = -0.1.
    assert losses.generalised_advantages(rewards, values, 0.9, 0.5).tolist() == pytest.approx(
        [0.00975, 1.355, -0.1], abs=1e-6
    )
    assert (losses.generalised_advantages(rewards, values, 1, 1) + values).tolist() == pytest.approx([1.95, 2.0, 1.9])


def test_the_ratio_is_clipped_only_where_it_has_moved_the_way_of_the_advantage():
    log_probs = T([1.5, 1.5, 0.5, 0.5, 1.25, 0.75]).log().requires_grad_()
    found, clipped = losses.clipped_policy_losses(log_probs, torch.zeros(6), T([2.0, -2, 2, -2, 1, -1]), 0.2, 0.3)
    assert found.tolist() == pytest.approx([-2.6, 3.0, -1.0, 1.6, -1.25, 0.8])
    assert clipped.tolist() == [True, False, False, True, False, True]
    assert torch.autograd.grad(found.sum(), log_probs)[0].tolist() == pytest.approx([0, 3, -1, 0, -1.25, 0])


def test_values_advantages_and_kl_by_hand():
    values, old, returns = T([1.0, 1.0, 0.1]), torch.zeros(3), T([1.0, -1.0, 1.0])
    assert losses.clipped_value_losses(values, old, returns, 0.2).tolist() == pytest.approx([0.32, 2.0, 0.405])
    assert losses.clipped_value_losses(values, old, returns, 0).tolist() == pytest.approx([0, 2.0, 0.405])
    assert losses.whitened(T([1.0, 3.0])).tolist() == pytest.approx([-1, 1]) and losses.whitened(T([3.0])) == 0
    assert losses.group_advantages(T([0.0, 0, 0, 4]), scale=False).tolist() == [-1, -1, -1, 3]
    assert losses.group_advantages(T([0.0, 0, 0, 4]), scale=True)[3] == pytest.approx(1.5, rel=1e-4)
    assert not losses.group_advantages(T([0.1] * 7), scale=True).any()
    assert losses.explained_variance(T([0.0, 1.0]), T([0.0, 2.0])) == pytest.approx(0.75)
    policy, reference = T([0.2, 0.8]), T([0.5, 0.5])
    exact = 0.2 * math.log(0.4) + 0.8 * math.log(1.6)
    assert float(policy @ losses.kl_estimates(policy.log(), reference.log())) == pytest.approx(exact)


def test_the_standard_error_counts_prompts_and_not_replies():
    rewards, prompts = T([1.0, 1, 2, 2, 6, 6, math.nan]).double().numpy(), T([7, 7, 8, 8, 9, 9, 5]).numpy()
    assert base._standard_error(rewards, prompts) == pytest.approx(statistics.stdev([1, 2, 6]) / math.sqrt(3))


def loaded(kind, folder, weights=None):
    model = kind.from_pretrained(folder, attn_implementation="eager").double()
    assert not model.load_state_dict(weights or {}, strict=False).unexpected_keys
    return model


def policy(runs, weights=None):
    return loaded(transformers.AutoModelForCausalLM, runs.settings["model"], weights)


def distributions(model, prompt, reply, temperature=TEMPERATURE):
    return (model(T([prompt + reply])).logits[0, len(prompt) - 1 : -1] / temperature).log_softmax(1)


def log_probs(model, prompt, reply, temperature=TEMPERATURE):
    return distributions(model, prompt, reply, temperature)[range(len(reply)), reply]


def text_of(reply):
    return tiny_tokenizer().decode(reply.ids[: len(reply.ids) - reply.ended]).lstrip(" ")


def spread(reply):
    return sum(text_of(reply).encode()) % 23 / 2 - 4


def error_of(loss, model, update):
    names, parameters = zip(*model.named_parameters(), strict=True)
    return gradient_error(update[1], dict(zip(names, torch.autograd.grad(loss, parameters), strict=True)))


def test_a_ppo_step_equals_a_plain_loop(ppo):
    """The second step, where the policy is no longer the reference; in its second epoch all clips act."""
    reward_model, tokenizer = save_reward_model(ppo.folder / "scorer"), tiny_tokenizer()
    taught = [("hello", "hi there"), ("one", "two")]
    settings = {
        "reward": (reward_model, ppo.reward("spread")),
        "reward_weights": (0.5, 1.0),
        "sft_data": write_rows(ppo.folder / "sft.jsonl", [{"prompt": p, "completion": c} for p, c in taught]),
        "sft_batch_size": 2,
        "sft_weight": 0.3,
        "score_clip": 3.0,
        "unended_penalty": 0.7,
        "gamma": 0.9,
        "steps": 2,
        "minibatches": 1,
        "lr": 0.003,
        "max_grad_norm": 0,
        "micro_tokens": 100,
        "schedule": "constant",
    }
    seen, lines = ppo.watch("run", max_new_tokens=3, eval_data=(), **settings)
    episodes = [(prompt, reply) for prompt, (reply,) in seen.rollouts[1]]
    assert {reply.ended for _, reply in episodes} == {True, False}

    def critic(weights=None):
        return loaded(transformers.AutoModelForSequenceClassification, reward_model, weights)

    def values(model, prompt, reply):
        return model.score(model.model(T([prompt + reply])).last_hidden_state)[0, len(prompt) - 1 : -1, 0]

    assert torch.equal(seen.updates[1][0]["score.weight"], critic().score.weight.float())
    reference, old_actor, old_critic = policy(ppo), policy(ppo, seen.updates[4][0]), critic(seen.updates[5][0])
    scorer = critic()
    scores, kls, olds, old_values, advantages = [], [], [], [], []
    with torch.no_grad():
        for prompt, reply in episodes:
            whole = prompt + tokenizer.encode(f"{text_of(reply)}<|end|>\n")
            scores.append(0.5 * float(scorer(T([whole])).logits) + spread(reply))
            olds.append(log_probs(old_actor, prompt, reply.ids))
            kls.append(olds[-1] - log_probs(reference, prompt, reply.ids))
            rewards = -0.1 * kls[-1]
            value = [*values(old_critic, prompt, reply.ids).tolist(), 0.0]
            rewards[-1] += min(3, max(-3, scores[-1])) - 0.7 * (not reply.ended)
            deltas = [float(r) + 0.9 * value[t + 1] - value[t] for t, r in enumerate(rewards)]
            advantages += [sum((0.9 * 0.95) ** n * d for n, d in enumerate(deltas[t:])) for t in range(len(deltas))]
            old_values += value[:-1]
    assert max(map(abs, scores)) > 3
    old, advantages, old_values = torch.cat(olds), T(advantages).double(), T(old_values).double()
    returns = advantages + old_values
    whitened = (advantages - advantages.mean()) / advantages.std(correction=0)

    found = []
    for actor_update, critic_update in (seen.updates[4:6], seen.updates[6:8]):
        actor, new_critic = policy(ppo, actor_update[0]), critic(critic_update[0])
        ratios = (torch.cat([log_probs(actor, prompt, reply.ids) for prompt, reply in episodes]) - old).exp()
        surrogate = torch.minimum(ratios * whitened, ratios.clamp(0.8, 1.2) * whitened)
        asked = [tokenizer.encode(f"<|start|>user\n{p}<|end|>\n<|start|>assistant\n") for p, _ in taught]
        said = [tokenizer.encode(f"{c}<|end|>") for _, c in taught]
        supervised = -torch.cat([log_probs(actor, *row, 1.0) for row in zip(asked, said, strict=True)]).mean()
        loss = -surrogate.mean() + 0.3 * supervised
        now = torch.cat([values(new_critic, prompt, reply.ids) for prompt, reply in episodes])
        near = now.clamp(old_values - 0.2, old_values + 0.2)
        value_loss = torch.maximum((now - returns) ** 2, (near - returns) ** 2).mean() / 2
        clipped = (surrogate < ratios * whitened).double().mean()
        found.append([float(each.detach()) for each in (loss, value_loss, supervised, clipped)])
        assert error_of(loss, actor, actor_update) < 1e-5 and error_of(value_loss, new_critic, critic_update) < 1e-5
    assert found[1][3] > 0 and (near != now).any()
    shifted = torch.cat([log_probs(actor, prompt[:-1], prompt[-1:] + reply.ids[:-1]) for prompt, reply in episodes])
    assert error_of(-(shifted * whitened).mean(), actor, actor_update) > 0.1

    expected = dict(zip(("loss", "value_loss", "sft_loss", "clip_fraction"), T(found).mean(0).tolist(), strict=True))
    expected |= {
        "reward": statistics.fmean(scores),
        "kl": statistics.fmean(float(kl.sum()) for kl in kls),
        "explained_variance": float(1 - advantages.var() / returns.var()),
        "reply_length": len(old) / len(episodes),
        "ended": sum(reply.ended for _, reply in episodes) / len(episodes),
    }
    assert {name: lines[1][name] for name in expected} == pytest.approx(expected, rel=1e-4, abs=1e-5)


def test_a_single_ppo_update_equals_the_first_of_two_without_a_forward_pass_for_the_values(ppo):
    settings = {"steps": 1, "minibatches": 1, "micro_tokens": 100, "eval_data": (), "gamma": 0.9}
    settings["reward"] = save_reward_model(ppo.folder / "scorer"), ppo.reward("spread")
    twice, (expected,) = ppo.watch("twice", **settings)
    for size, device in [(1, "cpu"), (3, "cpu"), (1, "sim")]:
        once, (line,) = ppo.watch(f"{device}{size}", size, device, ppo_epochs=1, **settings)
        for own, other in zip(once.updates, (twice.updates[1], twice.updates[0]), strict=True):
            assert gradient_error(own[1], other[1]) < 1e-5
        assert line["explained_variance"] == pytest.approx(expected["explained_variance"], rel=1e-4, abs=1e-5)
        assert once.mapped_engines == twice.mapped_engines - 1
    (sharded,) = ppo.finish("sharded", 2, ppo_epochs=1, strategy="shard", **settings | {"micro_tokens": 40})
    for key in ("grad_norm", "critic_grad_norm", "value_loss", "explained_variance"):
        assert sharded[key] == pytest.approx(line[key], rel=1e-4, abs=1e-5)


@pytest.mark.parametrize(
    ("kl_weight", "epochs", "scale", "mask"), [(0.2, 2, True, False), (0.0, 1, False, True)], ids=["kl", "one update"]
)
def test_a_grpo_step_equals_a_plain_loop(grpo, kl_weight, epochs, scale, mask):
    """Some groups have equal rewards. Without KL those are not computed, which must change nothing."""
    settings = {"kl_weight": kl_weight, "grpo_epochs": epochs, "scale_advantages": scale, "mask_unended": mask}
    settings |= {"steps": 2, "minibatches": 1, "lr": 0.003, "max_grad_norm": 0, "batch_size": 20, "micro_tokens": 80}
    seen, lines = grpo.watch("run", reward=grpo.reward("equal_for_odd_rows"), schedule="constant", **settings)
    episodes, flat = [], 0
    for prompt, group in seen.rollouts[1]:
        is_odd = int(tiny_tokenizer().decode(prompt).split()[1]) % 2
        rewards = [0.1 if is_odd else spread(reply) for reply in group]
        std = statistics.stdev(rewards) + 1e-4 if scale else 1
        flat += len(set(rewards)) == 1
        episodes += [
            (prompt, reply.ids, (reward - statistics.fmean(rewards)) / std)
            for reply, reward in zip(group, rewards, strict=True)
            if reply.ended or not mask
        ]
    assert 0 < flat < 5 and lines[1]["flat_groups"] == pytest.approx(flat / 5) and (len(episodes) < 20) == mask

    def all_log_probs(model):
        return torch.cat([log_probs(model, prompt, ids) for prompt, ids, _ in episodes])

    reference, old = (all_log_probs(policy(grpo, w)).detach() for w in (None, seen.updates[epochs][0]))
    advantages = T([a for _, ids, a in episodes for _ in ids]).double()
    found, entropies = [], []
    for update in seen.updates[epochs:]:
        model = policy(grpo, update[0])
        now = all_log_probs(model)
        ratios = (now - old).exp()
        kl = (reference - now).exp() - (reference - now) - 1
        loss = (kl_weight * kl - torch.minimum(ratios * advantages, ratios.clamp(0.8, 1.28) * advantages)).mean()
        found.append(float(loss.detach()))
        everything = torch.cat([distributions(model, prompt, ids) for prompt, ids, _ in episodes]).detach()
        entropies.append(float(-(everything.exp() * everything).sum(1).mean()))
        assert error_of(loss, model, update) < 1e-5
    assert lines[1]["loss"] == pytest.approx(statistics.fmean(found), rel=1e-4, abs=1e-5)
    assert lines[1]["trained_tokens"] == len(old) and ("kl" in lines[1]) == bool(kl_weight)
    assert lines[1]["entropy"] == pytest.approx(statistics.fmean(entropies), rel=1e-4 if kl_weight else 0.15)
    if kl_weight:
        assert lines[1]["kl"] == pytest.approx(float((old - reference).sum()) / 20, rel=1e-4, abs=1e-5)
        assert lines[1]["clip_fraction"] > 0


@pytest.mark.parametrize("temperature", [1.0, 0.6])
def test_before_a_rollouts_first_update_every_ratio_is_one(runs, temperature):
    """Within 1e-4, both against the trainer's old log-probabilities and against the sampler's."""

    def body(world, command, settings):
        gaps, recipe = {}, {"ppo": ppo, "grpo": grpo}[command]

        def spy(policy, model, batch, token_losses, **keywords):
            def noting(log_probs, *others):
                for name in ("old_log_probs", "sampled_log_probs"):
                    gap = float((log_probs.detach() - batch.tokens(name)).expm1().abs().max())
                    gaps.setdefault(policy.engine.steps, []).append(gap)
                return token_losses(log_probs, *others)

            return policy_sums(policy, model, batch, noting, **keywords)

        with patch.object(recipe, "policy_sums", spy):
            watched(world, command, settings)
        return [max(gaps[update]) for update in range(8)]

    settings = {"out": runs.folder / "run", "temperature": temperature, "steps": 2, "eval_data": (), "top_p": 0.9}
    gaps = runs.ranks(1).run(body, runs.command, runs.settings | settings)[0]
    assert max(gaps[0], gaps[4]) < 1e-4 and min(gaps[1], gaps[5]) > 1e-2
    assert all(line["sampler_gap"] < 1e-5 for line in runs.metrics("run"))
