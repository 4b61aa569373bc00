"""One side of `benchmarks.families`. It runs as a script, under whichever instep is on the path."""

import json
import sys
import time
from pathlib import Path

import instep
from instep.devices.contract import DTYPES
from instep.lm.building import ModelSpec, build_model
from instep.lm.sampling import Request, Sampling, make_sampler
from instep.model_source import find_model

try:
    from instep.lm.policy import make_policy as make_language_model  # its name in release 0.1
except ImportError:
    from instep.lm.model import make_language_model


def sampling_speed(world, model: str, precision: str, job: dict) -> float:
    built = build_model(ModelSpec(find_model(model)), DTYPES[precision])
    sampler = make_sampler(make_language_model(built, None, world, precision=precision))
    requests = [Request(ids, key=(number,)) for number, ids in enumerate(job["prompts"])]
    sampler.sample(requests[:2], Sampling(max_new_tokens=4))
    start = time.perf_counter()
    groups = sampler.sample(requests, Sampling(max_new_tokens=job["new_tokens"]))
    return sum(len(reply.ids) for (reply,) in groups) / (time.perf_counter() - start)


def main() -> None:
    folder, side = Path(sys.argv[1]), sys.argv[2]
    job, model = json.loads((folder / "job.json").read_text()), str(folder / "model")
    if job["cpu_time"]:
        time.perf_counter = time.process_time
    with instep.start("cpu") as world:
        world.accelerator.tune()
        precision = world.accelerator.fastest_precision() if job["precision"] == "auto" else job["precision"]
        sampling = sampling_speed(world, model, precision, job)
    settings = {"steps": job["steps"], "batch_size": job["batch_size"], "precision": precision, "eval_share": 0}
    instep.sft(model=model, data=str(folder / "rows.jsonl"), out=str(folder / side), device="cpu", **settings)
    first, *timed = map(json.loads, (folder / side / "metrics.jsonl").read_text().splitlines())
    training = sum(line["tokens"] for line in timed) / sum(line["seconds"] for line in timed)
    print(json.dumps({"training": training, "sampling": sampling, "precision": precision, "loss": first["loss"]}))


if __name__ == "__main__":
    main()
