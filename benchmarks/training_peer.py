"""The peers' side of the training benchmark. It runs in TRL's environment, where there is no instep."""

import argparse
import json
import os
import time
from pathlib import Path
from typing import Any

import datasets
import digits
import torch
import transformers
import trl

BATCH, GROUP, NEW_TOKENS = 16, 8, 64
PROCESSES = int(os.environ.get("WORLD_SIZE", "1"))


class Peer:
    """The peers' trainers. Each public method makes the trainer of one workload."""

    def __init__(self, options: argparse.Namespace) -> None:
        self._options = options
        self.sampled = []
        self._rows = [json.loads(line) for line in options.data.read_text().splitlines()]
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
        self._data = {"train_dataset": datasets.Dataset.from_list(self._rows), "processing_class": self._tokenizer}
        if options.lora_rank:
            import peft

            rank, task = options.lora_rank, "SEQ_CLS" if options.trainer == "reward" else "CAUSAL_LM"
            self._data["peft_config"] = peft.LoraConfig(
                r=rank, lora_alpha=2 * rank, target_modules="all-linear", task_type=task
            )
        self._settings = {
            "output_dir": options.out,
            "max_steps": options.steps,
            "per_device_train_batch_size": options.micro,
            "gradient_accumulation_steps": BATCH // options.micro // PROCESSES,
            "learning_rate": 1e-5,
            "optim": "adamw_torch_fused",
            "bf16": options.precision == "bf16",
            "use_cpu": True,
            "gradient_checkpointing": False,
            "ddp_find_unused_parameters": False,
            "save_strategy": "no",
            "logging_steps": 1,
            "report_to": [],
            "disable_tqdm": True,
        }

    def sft(self) -> Any:
        config = trl.SFTConfig(**self._settings, padding_free=True, max_length=None)
        return trl.SFTTrainer(self._model(), config, **self._data)

    def trainer(self) -> Any:
        """transformers' own, on the `sft` workload."""
        examples = []
        for row in self._rows:
            prompt = self._tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True)["input_ids"]
            whole = self._tokenizer.apply_chat_template(row["prompt"] + row["completion"])["input_ids"]
            examples.append({"input_ids": whole, "labels": [-100] * len(prompt) + whole[len(prompt) :]})
        arguments = transformers.TrainingArguments(**self._settings)
        return transformers.Trainer(self._model(), arguments, transformers.DataCollatorWithFlattening(), examples)

    def reward(self) -> Any:
        return trl.RewardTrainer(self._scorer(), trl.RewardConfig(**self._settings), **self._data)

    def dpo(self) -> Any:
        reference = None if self._options.lora_rank else self._model()
        return trl.DPOTrainer(self._model(), reference, trl.DPOConfig(**self._settings), **self._data)

    def kto(self) -> Any:
        reference = None if self._options.lora_rank else self._model()
        return trl.KTOTrainer(self._model(), reference, trl.KTOConfig(**self._settings), **self._data)

    def distill(self) -> Any:
        """The forward KL on the data's replies, which only the experimental trainer has."""
        from trl.experimental.gkd import GKDConfig, GKDTrainer

        chats = [{"messages": row["prompt"] + row["completion"]} for row in self._rows]
        data = self._data | {"train_dataset": datasets.Dataset.from_list(chats)}
        return GKDTrainer(self._model(), self._teacher(), GKDConfig(**self._settings, lmbda=0.0, beta=0.0), **data)

    def on_policy(self) -> Any:
        """The reverse KL on the student's own replies."""
        config = trl.DistillationConfig(**self._settings, beta=1.0, max_completion_length=NEW_TOKENS)
        return trl.DistillationTrainer(self._model(cache=True), self._teacher(), config, **self._data)

    def grpo(self) -> Any:
        def digit_share(completions: list, completion_ids: list, **_: Any) -> list[float]:
            self.sampled += map(len, completion_ids)
            return digits.share([], [turns[0]["content"] for turns in completions], [])

        config = trl.GRPOConfig(**self._settings, num_generations=GROUP, max_completion_length=NEW_TOKENS)
        return trl.GRPOTrainer(self._model(cache=True), digit_share, config, **self._data)

    def ppo(self) -> Any:
        from trl.trainer import ppo_trainer

        def counting(stop: int, pad: int, replies: torch.Tensor, truncate: Any = ppo_trainer.truncate_response) -> Any:
            ends = (replies == stop).int()
            self.sampled += (ends.cumsum(1) - ends == 0).sum(1).tolist()
            return truncate(stop, pad, replies)

        ppo_trainer.truncate_response = counting
        tokenizer = self._tokenizer
        tokenizer.padding_side = "left"
        ids = [tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True) for row in self._rows]
        prompts = datasets.Dataset.from_dict({"input_ids": ids})
        config = trl.PPOConfig(
            **self._settings,
            total_episodes=len(prompts),
            num_ppo_epochs=1,
            response_length=NEW_TOKENS,
            temperature=1.0,
            local_rollout_forward_batch_size=BATCH // PROCESSES,
            num_sample_generations=0,
            stop_token="eos",
        )
        actor, reference = self._model(cache=True), self._model()
        return trl.PPOTrainer(
            config, tokenizer, actor, reference, self._scorer(), prompts, self._scorer(), eval_dataset=prompts
        )

    def _model(self, *, cache: bool = False) -> Any:
        model = transformers.AutoModelForCausalLM.from_pretrained(self._options.model, dtype=torch.float32)
        model.config.use_cache = cache
        return model

    def conversation_tokens(self) -> int:
        chats = (row["prompt"] + row["completion"] for row in self._rows if "completion" in row)
        return sum(len(self._tokenizer.apply_chat_template(chat)["input_ids"]) for chat in chats)

    def _teacher(self) -> Any:
        dtype = torch.bfloat16 if self._options.precision == "bf16" else torch.float32
        return transformers.AutoModelForCausalLM.from_pretrained(self._options.teacher, dtype=dtype, use_cache=False)

    def _scorer(self) -> Any:
        scorer = transformers.AutoModelForSequenceClassification
        return scorer.from_pretrained(self._options.model, num_labels=1, dtype=torch.float32)


def tokens_in(row: dict[str, Any]) -> int:
    """The tokens of a row. DPO's rows hold their prompt once, but both sides compute it."""
    return sum(len(ids) * (2 if name.startswith("prompt") else 1) for name, ids in row.items() if name.endswith("_ids"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, kind in {"model": str, "data": Path, "out": str, "steps": int, "trainer": str, "micro": int}.items():
        parser.add_argument(f"--{name}", type=kind, required=True)
    parser.add_argument("--teacher")
    parser.add_argument("--precision", default="fp32")
    parser.add_argument("--lora-rank", type=int, default=0)
    options = parser.parse_args()
    peer = Peer(options)
    trainer = getattr(peer, options.trainer)()
    began = time.perf_counter()
    trainer.train()
    seconds = time.perf_counter() - began
    if os.environ.get("RANK", "0") == "0":
        losses = [
            entry[name] for entry in trainer.state.log_history for name in entry.keys() & {"loss", "loss/policy_avg"}
        ]
        tokens = sum(peer.sampled) * PROCESSES or sum(map(tokens_in, trainer.train_dataset))
        if options.trainer in ("kto", "distill", "on_policy"):
            tokens = peer.conversation_tokens() or trainer.state.num_input_tokens_seen
        print(json.dumps({"seconds": seconds, "tokens": tokens, "losses": losses}))


if __name__ == "__main__":
    main()
