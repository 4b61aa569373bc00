"""TRL's side of benchmarks/data.py, run in TRL's own environment: data_trl.py MODEL FILE PROCESSES"""

import json
import sys
import tempfile
import time

import pyarrow.compute as pc
from datasets import load_dataset
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from trl import SFTConfig, SFTTrainer


def main() -> None:
    name, path, processes = sys.argv[1], sys.argv[2], int(sys.argv[3])
    tokenizer = AutoTokenizer.from_pretrained(name)
    # The trainer prepares its data as it is made, and needs a model for that. A tiny one costs it nothing.
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "head_dim": 8}
    config = AutoConfig.from_pretrained(name, num_attention_heads=1, num_key_value_heads=1, **sizes)
    model = AutoModelForCausalLM.from_config(config)
    with tempfile.TemporaryDirectory() as out:
        settings = SFTConfig(
            output_dir=out,
            assistant_only_loss=True,
            max_length=2048,
            dataset_num_proc=processes if processes > 1 else None,
            use_cpu=True,
            bf16=False,
            report_to=[],
        )
        start = time.perf_counter()
        rows = load_dataset("json", data_files=path, split="train")
        trainer = SFTTrainer(model, args=settings, train_dataset=rows, processing_class=tokenizer)
        seconds = time.perf_counter() - start
    batches = trainer.train_dataset.with_format("arrow").iter(10_000)
    trained = sum(pc.sum(pc.not_equal(pc.list_flatten(batch["labels"]), -100)).as_py() for batch in batches)
    print(json.dumps({"seconds": seconds, "trained": trained}))


if __name__ == "__main__":
    main()
