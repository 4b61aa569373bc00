"""A Slurm cluster of two nodes in network namespaces, with its own configuration, key and state."""

import os
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.clusters import network
from tests.clusters.bench import PATIENCE, line_with, main, saved_step, say, steps_since, wait_for

SCRIPT = Path(__file__).parents[2] / "examples" / "slurm.sbatch"
CONFIGURATION = """
ClusterName=instep
SlurmctldHost=host-a({first})
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=20
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=2,batch_sched_delay=0
SlurmdParameters=config_overrides
MessageTimeout=60
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
GresTypes=gpu
NodeName=host-a NodeAddr={first} CPUs=2 Gres=gpu:2
NodeName=host-b NodeAddr={second} CPUs=2 Gres=gpu:2
PartitionName=spare Nodes=ALL Default=YES PriorityTier=1 GraceTime=60
PartitionName=urgent Nodes=ALL PriorityTier=2 PreemptMode=OFF
"""
ONE_NODE = ["--nodelist", "host-a", "--nodes", 1, "--ntasks", 2]


class Cluster:
    def __init__(self, host, folder):
        self.host, self.folder = host, folder

    def ask(self, *words):
        done = subprocess.run([*self.host.shell(), *map(str, words)], capture_output=True, text=True, timeout=PATIENCE)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout.strip()

    def submit(self, *words):
        """The job's number, and a function that reads its log."""
        job = self.ask("sbatch", "--parsable", "--output", self.folder / "%j.log", *words)
        path = self.folder / f"{job}.log"
        return job, lambda: path.read_text() if path.exists() else ""

    def state(self, job):
        return self.ask("squeue", "--noheader", "--states", "all", "--jobs", job, "--format", "%T")


@contextmanager
def cluster(bench):
    folder = bench.folder / "slurm"
    (folder / "state").mkdir(parents=True)
    first, second = network.ADDRESSES.values()
    (folder / "slurm.conf").write_text(CONFIGURATION.format(folder=folder, first=first, second=second))
    (folder / "gres.conf").write_text("Name=gpu File=/dev/null\nName=gpu File=/dev/zero\n")  # any device file will do
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # no plug-in uses it, but slurmd would search
    (folder / "munge.key").touch(0o600)
    (folder / "munge.key").write_bytes(os.urandom(128))
    os.environ["SLURM_CONF"] = str(folder / "slurm.conf")
    files = {"socket": "socket", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
    munge = [f"--{option}={folder}/munge.{name}" for option, name in files.items()]
    with network.hosts(bench.folder, 2) as hosts, ExitStack() as stack:
        daemons = []

        def start(host, *words):
            daemons.append(stack.enter_context(host.start(*words)))

        def log():
            return "".join(daemon.stderr for daemon in daemons)

        start(hosts[0], "munged", "--foreground", "--force", *munge)  # --force: its folder is private, not public
        wait_for("munged", (folder / "munge.socket").exists, log)
        start(hosts[0], "slurmctld", "-D")
        wait_for("slurmctld", lambda: "Running as primary" in log(), log)
        for host in hosts:
            start(host, "slurmd", "-D", "-N", host.name)
        slurm = Cluster(hosts[0], folder)

        def is_up():
            assert all(daemon.process.poll() is None for daemon in daemons), log()
            return slurm.ask("sinfo", "--noheader", "--format", "%t") == "idle"

        wait_for("the nodes", is_up, log)
        print(slurm.ask("sinfo", "--version"), flush=True)
        yield slurm


def srun(bench, slurm):
    """three tasks on two nodes, with no wrapper"""
    command = bench.sft("srun", steps=20, strategy="shard-optimizer")
    output = slurm.ask("srun", "--nodes", 2, "--ntasks", 3, "instep", *command)
    assert output.count("processes       3") == 1, output
    bench.assert_agrees("srun", steps=20)


def cards(bench, slurm):
    """each task sees only its own card, which is a simulated one here"""
    command = ["env", "CLUSTER_TEST_CARDS=1", "instep", *bench.sft("cards", steps=3, device="sim", eval_share=0.02)]
    seen = slurm.ask("srun", *ONE_NODE, "--gpus-per-task", 1, "printenv", "CUDA_VISIBLE_DEVICES")
    assert sorted(seen.split()) == ["0", "1"]
    assert "processes       2" in slurm.ask("srun", *ONE_NODE, "--gpus-per-task", 1, *command)
    say("Two tasks with a card each trained.")
    with slurm.host.start("srun", *ONE_NODE, "--gpus", 1, *command) as job:
        assert job.process.wait(PATIENCE) == 2
        say(f"Two tasks with one card: {line_with('needs its own', job.stderr)}")


def requeue(bench, slurm):
    """on one node, the example script is pre-empted, meets its time limit twice, and finishes unattended"""
    bench.brake.touch()
    job, log = slurm.submit(*ONE_NODE, "--time", 60, SCRIPT, *bench.sft("requeue", save_every=0), "--start-over")

    def stopped_and_resumed(count, how):
        wait_for("the save", lambda: log().count("saved at step") == count, log)
        wait_for("the requeue", lambda: slurm.state(job) == "PENDING", log)
        slurm.ask("scontrol", "update", f"JobId={job}", "TimeLimit=60")
        wait_for("the resume", lambda: steps_since(log(), "resuming", count) >= 3, log)
        step = saved_step(log())
        assert line_with("resuming", log()).endswith(f"after step {step}"), log()
        say(f"{how}, it saved step {step}, was requeued and went on from there.")

    wait_for("training", lambda: bench.step("requeue") >= 3, log)
    slurm.submit(*ONE_NODE, "--partition", "urgent", "--wrap", "sleep 1")
    stopped_and_resumed(1, "Pre-empted")
    for count in (2, 3):
        slurm.ask("scontrol", "update", f"JobId={job}", "TimeLimit=5")  # so that its last five minutes have begun
        stopped_and_resumed(count, "Near its time limit")
    bench.brake.unlink()
    wait_for("the end", lambda: slurm.state(job) == "COMPLETED", log)
    bench.assert_agrees("requeue")


def cancel(bench, slurm):
    """scancel saves the run, and the job is not requeued"""
    bench.brake.touch()
    job, log = slurm.submit(*ONE_NODE, "--time", 60, SCRIPT, *bench.sft("cancel", save_every=0))
    wait_for("training", lambda: bench.step("cancel") >= 3, log)
    slurm.ask("scancel", job)
    wait_for("the end", lambda: slurm.state(job) == "CANCELLED", log)
    bench.brake.unlink()
    assert "Requeueing" not in log(), log()
    saved = [folder.name for folder in (bench.folder / "cancel" / "checkpoints").glob("step-*")]
    assert saved == [f"step-{bench.step('cancel'):06}"], log()
    say(f"It saved step {bench.step('cancel')}.")


if __name__ == "__main__":
    network.require("ip", "unshare", "munged", "slurmctld", "slurmd", packages="iproute2, munge and slurm-wlm")
    main(__doc__, [srun, cards, requeue, cancel], cluster)
