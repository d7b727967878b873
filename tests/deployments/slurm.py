"""The batch script under Slurm, on three nodes whose GPUs are only device files."""

import re
from pathlib import Path

from .edits import edits_that_last
from .guest import CHECKOUT, HERE, expect, install_tarball, passed, run, start, until
from .network import HEAD, Node, create_nodes
from .traffic import Server, complete, expect_transfers, open_stream

ADMIN_KEY = "made-for-the-guest"
SETTINGS = f"""\
ClusterName=guest
SlurmctldHost=guest({HEAD})
SlurmUser=root
StateSaveLocation=/var/lib/slurm/slurmctld
SlurmdSpoolDir=/var/lib/slurm/%n
SlurmdPidFile=/run/slurmd-%n.pid
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
MpiDefault=none
GresTypes=gpu
NodeName=node[1-3] CPUs=8 RealMemory=1000 Gres=gpu:8
PartitionName=all Nodes=ALL Default=YES
"""


def start_cluster() -> list[Node]:
    nodes = create_nodes(3)
    Path("/etc/slurm/slurm.conf").write_text(SETTINGS)
    Path("/etc/slurm/gres.conf").write_text("Name=gpu File=/dev/gpu[0-7]\n")
    run(f"""
        for number in 0 1 2 3 4 5 6 7; do mknod /dev/gpu$number c 1 3; done
        install {HERE}/vllm /usr/local/bin
        useradd --create-home user
        systemctl start munge
    """)
    start("slurmctld", "slurmctld -D")
    for node in nodes:
        daemon = f"unshare --uts sh -c 'hostname {node.name}; exec slurmd -D'"
        start(node.name, node.inside(daemon))
    until("the nodes are idle", lambda: run("sinfo --noheader --format '%D %t'") == "3 idle")
    return nodes


class Job:
    def __init__(self, nodes: list[Node], settings: str = "") -> None:
        self.id = run(
            "runuser --user user -- env --chdir /home/user sbatch --parsable --nodes=3 --time=60"
            f" --export=ALL,MODEL=sim,PREFILL_NODES=1{settings} < {CHECKOUT}/deploy/slurm.sbatch"
        )
        self.output = Path(f"/home/user/slurm-{self.id}.out")
        start(f"job-{self.id}", f"tail -F {self.output}")
        self.proxy = Server(f"{nodes[0].address}:30000")
        self.workers = [Server(f"{node.address}:8000") for node in nodes]

    def show(self, name: str) -> str:
        return str(re.findall(rf"\b{name}=(\S+)", run(f"scontrol show job {self.id}"))[0])

    def until_serving(self) -> None:
        wanted = [
            (f"http://{worker.address}", role, True)
            for worker, role in zip(self.workers, ["prefill", "decode", "decode"], strict=True)
        ]

        def listed() -> list[tuple[str, str, bool]]:
            workers = self.proxy.call("GET /workers")["workers"]
            return sorted((one["url"], one["worker_type"], one["is_healthy"]) for one in workers)

        until("each node's worker is healthy", lambda: listed() == wanted)
        self.proxy.until_healthy()
        complete(self.proxy)

    def until_ended(self) -> tuple[str, str]:
        until("the job ends", lambda: not run("squeue --noheader"))
        until("its processes have ended", lambda: not run("pgrep --uid user || true"))
        expect(run("find /tmp -user user"), "")
        return self.show("JobState"), self.show("ExitCode")


def worker_on(node: Node) -> tuple[int, str]:
    """The worker's process and its handshake port."""
    line = run(f"pgrep --uid user --list-full --full '^pdproxy-sim.*--host {node.address} '")
    return int(line.split()[0]), re.findall(r"--handshake-port (\d+)", line)[0]


def check_start(job: Job, nodes: list[Node]) -> None:
    job.until_serving()
    for node in nodes:
        process, _ = worker_on(node)
        variables = Path(f"/proc/{process}/environ").read_text().split("\0")
        assert f"SLURMD_NODENAME={node.name}" in variables, variables
        assert "CUDA_VISIBLE_DEVICES=0,1,2,3,4,5,6,7" in variables, variables
    passed("the job serves, with a worker on each node that has all of the node's GPUs")


def check_worker_crash(job: Job, node: Node) -> None:
    process, port = worker_on(node)
    run(f"kill -KILL {process}")
    until("the worker has a new handshake port", lambda: worker_on(node)[1] != port)
    worker = job.workers[node.number - 1]

    def is_used() -> bool:
        complete(job.proxy)
        return worker.metric("sim_transfers_total") > 0

    job.until_serving()
    until("the new worker gets requests", is_used)
    expect_transfers(job.workers[0], worker)
    passed("a killed worker is started again with a new handshake port, and gets requests")


def check_proxy_crash(job: Job) -> None:
    find = "pgrep --uid user --exact pdproxy"
    before = run(find)
    with edits_that_last(Server(job.proxy.address, {"x-api-key": ADMIN_KEY}), job.workers[1]):
        run(f"kill -KILL {before}")
        until("the script restarts the proxy", lambda: run(find) != before)
    passed("a killed proxy is started again, and keeps a drain and a group's weight")


def check_time_limit(job: Job) -> None:
    with open_stream(job.proxy):
        run(f"scontrol update JobId={job.id} TimeLimit=11")
        until("the proxy drains", lambda: job.proxy.status("GET /health") == 503)
    expect(job.until_ended(), ("COMPLETED", "0:0"))
    assert "has expired" not in job.output.read_text(), "a worker was started after the job's end"
    passed("before its time limit the job waits for an open stream, and then completes")


def check_cancel(job: Job) -> None:
    job.until_serving()
    run(f"scancel {job.id}")
    expect(job.until_ended()[0], "CANCELLED")
    passed("a job in READ mode serves, and scancel leaves none of its processes")


def check_mistake(job: Job) -> None:
    expect(job.until_ended()[0], "FAILED")
    passed("a job with no decode node fails at once")


def check() -> None:
    install_tarball()
    nodes = start_cluster()
    job = Job(nodes, f",PDPROXY_ADMIN_API_KEY={ADMIN_KEY}")
    check_start(job, nodes)
    check_worker_crash(job, nodes[2])
    check_proxy_crash(job)
    check_time_limit(job)
    check_cancel(Job(nodes, ",MODE=read"))
    check_mistake(Job(nodes, ",PREFILL_NODES=3"))
