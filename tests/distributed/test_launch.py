"""Launchers' variables, and the rendezvous. tests/clusters runs the real launchers."""

import os
import socket
import sys
from unittest import mock

import pytest

import instep
from instep.cli.main import run
from instep.distributed.errors import MissingRankError
from instep.distributed.launch import environment
from instep.distributed.launch.ray.workers import check_address_and_out, plan_workers
from instep.distributed.launch.rendezvous import RankInfo, choose_interface
from instep.errors import InputError, InstepError
from tests.distributed.worlds import caught
from tests.ranks import Pool

TASK = {
    "SLURM_JOB_ID": "812",
    "SLURM_STEP_ID": "0",
    "SLURM_STEP_NUM_TASKS": "28",
    "SLURM_STEP_TASKS_PER_NODE": "8(x3),4",
    "SLURM_STEP_NODELIST": "gpu[07-09,12]",
    "SLURM_PROCID": "25",
    "SLURM_LOCALID": "1",
    "SLURM_NODEID": "3",
    "SLURM_CPUS_ON_NODE": "24",
}


@pytest.fixture
def environ():
    with mock.patch.dict(os.environ, clear=True):
        yield os.environ


def test_a_task_gets_torchruns_variables(environ):
    environ.update(TASK, MASTER_PORT="1234")
    assert environment.is_launched()
    names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT", "OMP_NUM_THREADS")
    assert [environ[name] for name in names] == ["25", "28", "1", "4", "gpu07", "1234", "6"]


@pytest.mark.parametrize(
    ("nodes", "first"), [("a,b", "a"), ("r[1-2]-n[007,9-12],z", "r1-n007"), ("login,gpu[1,3]", "login")]
)
def test_the_first_node(nodes, first):
    assert environment.slurm_variables(TASK | {"SLURM_STEP_NODELIST": nodes})["MASTER_ADDR"] == first


def test_neighbouring_jobs_and_steps_have_different_ports():
    changes = [{"SLURM_JOB_ID": str(job), "SLURM_STEP_ID": str(step)} for job in range(100) for step in range(20)]
    assert len({environment.slurm_variables(TASK | change)["MASTER_PORT"] for change in changes}) == len(changes)


@pytest.mark.parametrize(
    "variables",
    [
        pytest.param({"SLURM_JOB_ID": "812", "SLURM_NTASKS": "8", "SLURM_PROCID": "0"}, id="a batch script"),
        pytest.param(TASK | {"SLURM_STEP_NUM_TASKS": "1"}, id="a single task"),
        pytest.param(TASK | {"SLURM_PTY_PORT": "40000"}, id="a shell from srun --pty"),
        pytest.param(TASK | {"RANK": "3"}, id="torchrun under srun"),
    ],
)
def test_what_is_no_task_of_a_parallel_step_is_left_alone(environ, monkeypatch, variables):
    monkeypatch.setattr(os, "isatty", lambda descriptor: True)
    environ.update(variables)
    environment.adopt_slurm()
    assert "WORLD_SIZE" not in environ


def test_variables_that_make_no_sense_are_refused():
    with pytest.raises(InputError, match="SLURM_LOCALID is not set"):
        environment.slurm_variables({name: value for name, value in TASK.items() if name != "SLURM_LOCALID"})


def agent(name, restarts=0):
    return {
        "TORCHELASTIC_ERROR_FILE": f"/tmp/torchelastic_x/sft_{name}/attempt_{restarts}/0/error.json",
        "TORCHELASTIC_RUN_ID": "sft",
        "TORCHELASTIC_RESTART_COUNT": str(restarts),
    }


@pytest.mark.parametrize(
    ("before", "after", "is_restart"),
    [
        pytest.param(agent("a"), agent("a"), True, id="a host joined"),
        pytest.param(agent("a"), agent("a", 1), True, id="torchrun restarted"),
        pytest.param(agent("a"), agent("b"), False, id="torchrun was run again"),
        pytest.param(agent("a"), agent("b", 1), False, id="run again, and restarted before it had begun"),
        pytest.param({"SLURM_JOB_ID": "7"}, {"SLURM_JOB_ID": "7", "SLURM_RESTART_COUNT": "1"}, True, id="requeued"),
        pytest.param({"SLURM_JOB_ID": "7"}, {"SLURM_JOB_ID": "7"}, False, id="typed again in one allocation"),
        pytest.param({"SLURM_JOB_ID": "7"}, {"SLURM_JOB_ID": "8", "SLURM_RESTART_COUNT": "1"}, False, id="another job"),
        pytest.param({}, {}, False, id="no launcher"),
    ],
)
def test_start_over_acts_once_in_a_launch(environ, monkeypatch, before, after, is_restart):
    with mock.patch.dict(environ, before):
        marks = environment.launch_ids()
        assert not environment.is_restart_of(marks)  # a program that asks twice means it twice
    monkeypatch.setattr(environment, "_THIS_PROCESS", "a later process")
    environ.update(after)
    assert environment.is_restart_of(marks) == is_restart


def free_port():
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        return str(holder.getsockname()[1])


def test_ranks_rendezvous_through_sruns_variables_and_take_their_own_cards():
    port = free_port()

    def work():
        from instep.testing.sim import Simulated

        rank = int(os.environ["RANK"])
        Simulated.visibility_variables, Simulated.count = ("CARDS",), lambda self: 1
        for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "INSTEP_STORE_FILE"):
            del os.environ[name]
        os.environ.update(TASK, SLURM_STEP_NUM_TASKS="2", SLURM_STEP_TASKS_PER_NODE="2", SLURM_NODEID="0", CARDS="0")
        os.environ.update(SLURM_PROCID=str(rank), SLURM_LOCALID=str(rank), MASTER_PORT=port)
        refusals = [str(caught(instep.start, device, timeout=60)) for device in ("sim", ["cpu", "sim"][rank])]
        os.environ["CARDS"] = str(rank)
        with instep.start("sim", timeout=60) as world:
            return refusals, world.all_gather_object((world.rank, world.local_rank, world.local_size))

    with Pool(2, device=None) as pool:
        for (one_card, two_kinds), layout in pool.run(work):
            assert "2 processes and 1 device under CARDS='0'" in one_card
            assert "has cpu and rank 1 on" in two_kinds
            assert layout == [(0, 0, 2), (1, 1, 2)]


def test_a_port_that_is_taken_or_closed_is_named(environ):
    environ.update(WORLD_SIZE="2", MASTER_ADDR="127.0.0.1")
    with socket.create_server(("127.0.0.1", 0)) as other:
        environ.update(RANK="0", MASTER_PORT=str(other.getsockname()[1]))
        with pytest.raises(InstepError, match=r"another program has it\. Set MASTER_PORT"):
            instep.start("cpu", timeout=0.3)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        environ.update(RANK="1", MASTER_PORT=str(deaf.getsockname()[1]))
        with pytest.raises(MissingRankError, match=r"to reach rank 0 at 127\.0\.0\.1, port \d+ \(Connection refused"):
            instep.start("cpu", timeout=0.3)


@pytest.mark.parametrize(
    ("rank", "name_means", "expected"), [(0, "127.0.1.1", "fast"), (1, "127.0.1.1", "slow"), (1, "10.9.0.2", None)]
)
def test_gloo_is_kept_off_loopback_between_hosts(environ, monkeypatch, rank, name_means, expected):
    interfaces = {"lo": "127.0.0.1", "fast": "10.0.0.1", "slow": "10.0.0.2"}
    monkeypatch.setattr("psutil.net_if_addrs", lambda: {k: [mock.Mock(address=v)] for k, v in interfaces.items()})
    addresses = [("127.0.0.1", "127.0.1.1"), ("10.0.0.2", "10.0.0.1")]
    choose_interface([RankInfo(name_means, "cpu", None, None, *ends) for ends in addresses], rank)
    assert environ.get("GLOO_SOCKET_IFNAME") == expected


GPU_NODES = [{"CPU": 4}, {"CPU": 64, "GPU": 8}, {"CPU": 24, "GPU": 4}]


@pytest.mark.parametrize(
    ("nodes", "device", "processes", "expected"),
    [
        (GPU_NODES, "auto", None, (12, {"CPU": 6, "GPU": 1})),
        (GPU_NODES, "cpu", None, (3, {"CPU": 4})),
        ([{}, {"CPU": 8}, {"CPU": 8}], "auto", 3, (3, {"CPU": 4})),
        ([{"CPU": 4}], "cuda", 16, (16, {"CPU": 1, "GPU": 1})),
    ],
)
def test_what_ray_is_asked_for(nodes, device, processes, expected):
    assert plan_workers(nodes, device, processes) == expected


def test_a_run_is_not_put_where_ray_deletes_it(environ, tmp_path, monkeypatch):
    (job := tmp_path / "session" / "runtime_resources" / "working_dir_files").mkdir(parents=True)
    monkeypatch.chdir(job)
    check_address_and_out(str(tmp_path / "run"))
    with pytest.raises(InputError, match="which Ray deletes"):
        check_address_and_out("runs/sft")


def test_ray_refuses_what_it_cannot_run(monkeypatch):
    with pytest.raises(InputError, match="Did you mean sft"):
        run(["ray", "sfft"])
    monkeypatch.setitem(sys.modules, "instep.distributed.launch.ray.train", None)
    with pytest.raises(InputError, match=r"instep\[ray\]"):
        run(["ray", "sft", "--model", "m", "--data", "d", "--out", "o"])
