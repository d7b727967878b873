"""The tarball's unit under systemd."""

from pathlib import Path

from .edits import edits_that_last
from .guest import (
    NET_ADMIN_AND_BPF,
    Failed,
    capabilities,
    expect,
    install_tarball,
    passed,
    process_status,
    run,
    start,
    until,
)
from .traffic import STEP_MS, Server, complete, expect_transfers, load, open_stream

PROXY, METRICS = Server("127.0.0.1:30000"), Server("127.0.0.1:29000")
PREFILL, DECODE, SPARE = (Server(f"127.0.0.1:{port}") for port in (8100, 8200, 8300))
SETTINGS = """\
PDPROXY_VLLM_PD_DISAGGREGATION=true
PDPROXY_KV_CONNECTOR=moriio
PDPROXY_VLLM_DISCOVERY_ADDRESS=0.0.0.0:36367
"""


def configure(*more: str) -> None:
    Path("/etc/pdproxy.env").write_text(SETTINGS + "".join(f"{line}\n" for line in more))


def show(name: str) -> str:
    return run(f"systemctl show --value --property {name} pdproxy")


def main_process() -> int:
    return int(show("MainPID"))


def is_running(process: int) -> bool:
    return Path(f"/proc/{process}").exists()


def start_worker(role: str, worker: Server) -> None:
    port = int(worker.address.rpartition(":")[2])
    start(
        f"{role}-{port}",
        f"pdproxy-sim --role {role} --mode write --port {port} --step-ms {STEP_MS}"
        f" --handshake-port {port + 1} --notify-port {port + 2} --register 127.0.0.1:36367",
    )


def expect_confined_with_ebpf() -> None:
    assert "0" not in process_status(main_process())["Uid"].split(), "the proxy runs as root"
    expect(capabilities(main_process()), NET_ADMIN_AND_BPF)
    expect(METRICS.metric("pdproxy_ebpf_attached"), 3)


def check_start() -> None:
    configure()
    run("systemctl enable --now pdproxy")
    # There is no wait here, because the unit counts as started only once the proxy listens.
    expect(PROXY.status("GET /liveness"), 200)
    expect_confined_with_ebpf()
    start_worker("prefill", PREFILL)
    start_worker("decode", DECODE)
    PROXY.until_healthy()
    complete(PROXY)
    assert METRICS.metric("pdproxy_ebpf_worker_bytes_total") > 0
    passed("the unit starts without root, attaches its eBPF programs and serves")


def check_reloads() -> None:
    first = main_process()
    with load(PROXY) as tally:
        with open_stream(PROXY):
            install_tarball()
            configure("PDPROXY_ALSO_LISTEN=127.0.0.1:28000")
            run("systemctl reload pdproxy")
            second = main_process()
            complete(Server("127.0.0.1:28000"))
            with open_stream(PROXY):
                run("systemctl reload pdproxy")
                processes = {first, second, main_process()}
                expect([is_running(process) for process in processes], [True] * 3)
        until("the old processes end", lambda: not is_running(first) and not is_running(second))
    expect((show("ActiveState"), show("NRestarts")), ("active", "0"))
    expect(Path(f"/proc/{main_process()}/exe").readlink(), Path("/usr/local/bin/pdproxy"))
    expect_confined_with_ebpf()
    passed(f"two reloads take a new binary and settings, and cut none of {tally.served} streams")


def check_failed_reloads() -> None:
    before = main_process()
    never_ready = ["PDPROXY_HEALTH_CHECK_ENDPOINT=/nowhere", "PDPROXY_TAKEOVER_WAIT_SECS=3"]
    with load(PROXY) as tally, open_stream(PROXY):
        for mistake in (["PDPROXY_EBPF=misspelt"], never_ready):
            configure(*mistake)
            try:
                run("systemctl reload pdproxy")
            except Failed:
                expect((show("ActiveState"), main_process()), ("active", before))
            else:
                raise AssertionError(f"a reload with {mistake} succeeded")
    configure()
    passed(f"two bad reloads fail, and the old process serves {tally.served} streams meanwhile")


def check_crash() -> None:
    start_worker("decode", SPARE)
    before = main_process()
    with edits_that_last(PROXY, SPARE):
        run(f"kill -KILL {before}")
        until("systemd restarts the proxy", lambda: main_process() not in (0, before))
    expect(show("NRestarts"), "1")
    expect_confined_with_ebpf()
    passed("after SIGKILL the proxy is restarted, and keeps a drain and a group's weight")


def check_stop() -> None:
    with open_stream(PROXY):
        run("systemctl stop --no-block pdproxy")
        until("the proxy drains", lambda: PROXY.status("GET /health") == 503)
    until("the unit has stopped", lambda: show("ActiveState") != "deactivating")
    expect((show("ActiveState"), show("Result")), ("inactive", "success"))
    passed("a stop waits for an open stream")


def check() -> None:
    install_tarball()
    check_start()
    check_reloads()
    check_failed_reloads()
    check_crash()
    check_stop()
    expect_transfers(PREFILL, DECODE)
