"""Programs that know nothing of instep, run on its backend and on gloo."""

import os

import pytest
import torch
import torch.distributed as dist
from torch import nn

from tests.ranks import Pool


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 15), nn.Tanh(), nn.Linear(15, 15), nn.Tanh(), nn.Linear(15, 1))


def examples():
    return torch.randn(16, 7, generator=torch.Generator().manual_seed(1))


def error_of(model, rows):
    return (model(rows[:, :6]) - rows[:, 6:]).square().mean()


def train(model):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for rows in examples().split(4):
        error_of(model, rows[dist.get_rank() :: 2]).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def sharded():
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import init_device_mesh

    model, mesh = network(), init_device_mesh("cpu", (2,))
    for module in (*model[::2], model):
        fully_shard(module, mesh=mesh)
    return model


def distributed_data_parallel(backend, folder):
    model = network()
    model[0].weight.data += dist.get_rank()  # for the wrapper's broadcast to undo
    return train(
        nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1e-4, find_unused_parameters=True)
    ).module.state_dict()


def fsdp2(backend, folder):
    return {name: value.full_tensor() for name, value in train(sharded()).state_dict().items()}


def distributed_checkpoints(backend, folder):
    import torch.distributed.checkpoint as dcp

    trained = train(sharded()).state_dict()
    dcp.save(trained, checkpoint_id=folder / "blocking")
    dcp.async_save(trained, checkpoint_id=folder / "background", process_group=dist.new_group()).result()
    loaded, again = network().state_dict(), sharded().state_dict()
    dcp.load(loaded, checkpoint_id=folder / "blocking")
    dcp.load(again, checkpoint_id=folder / "background")
    torch.testing.assert_close({name: value.full_tensor() for name, value in again.items()}, loaded)
    return loaded


def lightning_trainer(backend, folder):
    import lightning
    from lightning.pytorch.plugins.environments import TorchElasticEnvironment
    from lightning.pytorch.strategies import DDPStrategy

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = network()

        def training_step(self, rows, _):
            loss = error_of(self.model, rows)
            self.log("loss", loss, sync_dist=True)
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    strategy = DDPStrategy(process_group_backend=backend, cluster_environment=TorchElasticEnvironment())
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(
        accelerator="cpu", devices=2, strategy=strategy, max_epochs=2, default_root_dir=folder, **quiet
    )
    trainer.fit(Task(), torch.utils.data.DataLoader(examples(), batch_size=2))
    trainer.save_checkpoint(folder / "last.ckpt")
    saved = torch.load(folder / "last.ckpt", weights_only=True)["state_dict"]
    return {
        **{name.removeprefix("model."): value for name, value in saved.items()},
        "loss": trainer.callback_metrics["loss"],
    }


def transformers_trainer(backend, folder):
    from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

    torch.manual_seed(0)
    model = LlamaForCausalLM(
        LlamaConfig(vocab_size=32, hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2)
    )
    rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(32, (16, 8))]
    settings = {"per_device_train_batch_size": 2, "max_steps": 3, "optim": "sgd", "learning_rate": 0.5, "save_steps": 2}
    arguments = TrainingArguments(folder, use_cpu=True, report_to="none", disable_tqdm=True, **settings)
    trainer = Trainer(model, arguments, train_dataset=rows, eval_dataset=rows[:5])
    assert arguments.world_size == 2
    before = model.lm_head.weight.clone()
    trainer.train()
    assert isinstance(trainer.model_wrapped, nn.parallel.DistributedDataParallel)
    assert not torch.equal(model.lm_head.weight, before)
    return {**model.state_dict(), "loss": trainer.evaluate()["eval_loss"]}


@pytest.fixture(scope="module")
def pools(private_cache):
    """Two processes for each backend, with no world of instep's in them."""
    rendezvous = {"MASTER_ADDR": "127.0.0.1"}
    stores = {
        backend: dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False) for backend in ("instep", "gloo")
    }
    launched = {
        backend: Pool(2, None, {**rendezvous, "MASTER_PORT": str(store.port), "TORCHELASTIC_USE_AGENT_STORE": "True"})
        for backend, store in stores.items()
    }
    yield launched
    for pool in launched.values():
        pool.close()


def run_client(client, backend, folder):
    if not dist.is_initialized() and client is not lightning_trainer:  # Lightning makes the group itself.
        dist.init_process_group(backend)
    result = client(backend, folder)
    assert (dist.get_backend(), dist.get_rank()) == (backend, int(os.environ["RANK"]))
    return result


@pytest.mark.parametrize(
    "client", [lightning_trainer, distributed_data_parallel, fsdp2, distributed_checkpoints, transformers_trainer]
)
def test_results_equal_gloos(pools, tmp_path, client):
    results = {backend: pool.run(run_client, client, backend, tmp_path / backend) for backend, pool in pools.items()}
    torch.testing.assert_close(results["instep"], results["gloo"], rtol=0, atol=0)
    torch.testing.assert_close(*results["instep"], rtol=0, atol=0)
    if client is not transformers_trainer:
        assert not torch.equal(results["instep"][0]["0.weight"], network()[0].weight)
