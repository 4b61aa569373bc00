"""Two hosts in network namespaces, under torchrun."""

from contextlib import ExitStack

from tests.clusters import network
from tests.clusters.bench import PATIENCE, line_with, main, saved_step, say, steps_since, wait_for
from tests.tiny import conversations, write_rows

TIMEOUT = 45


def fixed(bench, hosts):
    """sharded over two processes on one host and one on the other"""
    with ExitStack() as stack:
        jobs = []
        for number, host in enumerate(hosts):
            options = ["--nnodes", 2, "--node-rank", number, "--nproc-per-node", 2 - number, "--master-addr", "host-a"]
            jobs.append(
                stack.enter_context(
                    host.start("torchrun", *options, "-m", "instep", *bench.sft("fixed", steps=20, strategy="shard"))
                )
            )
        for job in jobs:
            assert job.process.wait(PATIENCE) == 0, job.stderr
        assert "processes       3" in jobs[0].stdout and not jobs[1].stdout
    bench.assert_agrees("fixed", steps=20)


def refusals(bench, hosts):
    """hosts that differ, started with no launcher but the variables"""
    runs, elsewhere = bench.folder / "runs", bench.folder / "elsewhere"
    for folder in (runs, elsewhere):
        folder.mkdir()
    other_rows = write_rows(bench.folder / "other.jsonl", conversations(120, seed=1))
    cases = {
        "--lr is 0.0003 on host-a (rank 0) and 0.001 on host-b (rank 1)": ({"lr": 1e-3}, {}),
        "--data has other contents on host-b than on host-a": ({}, {bench.settings["data"]: other_rows}),
        "did not appear on host-b": ({}, {runs: elsewhere}),
        "On host-b: ": ({"data": bench.folder / "absent.jsonl"}, {}),
    }
    job = {"WORLD_SIZE": "2", "MASTER_ADDR": "host-a", "MASTER_PORT": "29500"}
    for words, (changes, mounts) in cases.items():
        with (
            hosts[0].start("instep", *bench.sft("runs/refused"), env=job | {"RANK": "0"}) as first,
            hosts[1].start(
                "instep", *bench.sft("runs/refused", **changes), env=job | {"RANK": "1"}, mounts=mounts
            ) as second,
        ):
            for each in (first, second):
                assert each.process.wait(PATIENCE) == 2 and words in each.stderr, each.stderr
                assert len(each.stderr.splitlines()) == 1, each.stderr
            say(first.stderr.strip())
        assert not list(runs.iterdir()) and not list(elsewhere.iterdir())


def unreachable(bench, hosts):
    """hosts that rendezvous, and then can't open further connections"""
    job = {"WORLD_SIZE": "2", "MASTER_ADDR": "host-a", "MASTER_PORT": "29500", "GLOO_SOCKET_IFNAME": "lo"}
    with ExitStack() as stack:
        words = ["instep", *bench.sft("unreachable", timeout=TIMEOUT)]
        jobs = [stack.enter_context(host.start(*words, env=job | {"RANK": str(n)})) for n, host in enumerate(hosts)]
        for each in jobs:
            assert each.process.wait(PATIENCE) == 1 and "Traceback" not in each.stderr, each.stderr
            say(line_with("GLOO_SOCKET_IFNAME", each.stderr))


def elastic(bench, hosts):
    """a host is killed, comes back, and is then cut off"""
    # The one that goes has rank 0, and with it the run's folder. --start-over must act only once.
    leaver, stayer = hosts
    words = ["torchrun", "--nnodes", "1:2", "--nproc-per-node", 1, "--max-restarts", 5, "--rdzv-backend", "c10d"]
    words += ["--rdzv-endpoint", f"{stayer.name}:29400", "--rdzv-id", "sft", "--rdzv-conf", "last_call_timeout=20"]
    words += ["-m", "instep", *bench.sft("elastic", timeout=TIMEOUT), "--start-over"]
    environment = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    bench.brake.touch()
    with stayer.start(*words, env=environment) as staying:

        def trains(job, processes, count, what):
            seconds = wait_for(
                what,
                lambda: steps_since(job.stdout, f"processes       {processes}", count) >= 1,
                lambda: "\n".join([staying.stdout, staying.stderr, job.stdout, job.stderr]),
            )
            wait_for("a save", lambda: steps_since(job.stdout, f"processes       {processes}", count) >= 8, str)
            return seconds

        def resumed(job):
            return line_with("resuming", job.stdout).removeprefix("resuming").strip()

        with leaver.start(*words, env=environment) as leaving:
            trains(leaving, 2, 1, "both hosts to train")
            alone = staying.stdout.count("processes       1")
            leaver.kill()
        say(f"{leaver.name} was killed at step {bench.step('elastic')}.")
        seconds = trains(staying, 1, alone + 1, "one host to go on")
        say(line_with("died or left", staying.stderr))
        say(f"{seconds:.0f} s later {stayer.name} went on alone, {resumed(staying)}.")

        with leaver.start(*words, env=environment) as leaving:
            seconds = trains(leaving, 2, 1, "the host to rejoin")
            saved = saved_step(staying.stderr)
            assert resumed(leaving) == f"after step {saved}"
            say(f"{leaver.name} came back. {seconds:.0f} s later both went on, {resumed(leaving)}, losing none.")

            leaver.unplug()
            say(f"The link was cut at step {bench.step('elastic')}, with --timeout {TIMEOUT}.")
            seconds = trains(staying, 1, alone + 2, "one host to go on without its link")
            say(line_with("down or cut off", staying.stderr))
            say(f"{seconds:.0f} s later {stayer.name} went on alone, {resumed(staying)}.")
            bench.brake.unlink()
            assert leaving.process.wait(PATIENCE) != 0
            say(f"{leaver.name} ended with: {line_with('down or cut off', leaving.stderr)}")
        assert staying.process.wait(PATIENCE) == 0, staying.stderr
    bench.assert_agrees("elastic")


if __name__ == "__main__":
    network.require("ip", "unshare", packages="iproute2")
    main(__doc__, [fixed, refusals, unreachable, elastic], lambda bench: network.hosts(bench.folder, 2))
