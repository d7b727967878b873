//! The XDP program, only ever attached inside a namespace made for the test.

use std::process::Command;

use crate::support::{
    cgroup::Cgroup,
    netns::Netns,
    packet::{ACK, FIN, Packet, RST, SYN, XdpProgram},
    *,
};

const DROPPED: &str = "pdproxy_ebpf_xdp_dropped_total";

/// A host with one interface, `eth`, and the far end of its cable.
fn host() -> (Netns, Netns) {
    let (host, far) = (Netns::create(), Netns::create());
    host.cable(&far, "eth");
    host.run("ip address add 10.9.0.1/24 dev eth; ip address add fd00::1/64 dev eth nodad");
    (host, far)
}

fn guarded(cgroup: &Cgroup, ports: Ports, flags: &str) -> Proxy {
    Proxy::spawn(
        cgroup.command(BINARY),
        ports,
        &format!("--ebpf require --xdp-interface eth {flags}"),
    )
}

#[tokio::test]
async fn kernel_drops_only_bare_syns_that_a_rule_forbids() {
    let Some(cgroup) = privileged() else { return };
    let (host, _far) = host();
    let _inside = host.enter();
    let flags = "--host :: --port 30000 --vllm-discovery-address [::]:36367 --discovery-allow 10.9.0.0/24 fd00::/64 --xdp-syn-rate 1";
    let proxy = guarded(&cgroup, Ports::free(), flags).started().await;
    let program = XdpProgram::with_id(host.xdp_on("eth").unwrap().0);

    let stranger = |destination, flags| Packet::tcp("10.8.0.5:40000", destination, flags);
    let syn = stranger("10.9.0.1:36367", SYN);
    let syn6 = Packet::tcp("[fd01::5]:40000", "[fd00::1]:36367", SYN);
    let dropped = [
        ("a stranger's SYN to discovery", syn.clone()),
        ("with ECN", stranger("10.9.0.1:36367", SYN | 0xc0)),
        (
            "with IP options",
            Packet {
                ipv4_options: 40,
                ..syn.clone()
            },
        ),
        (
            "in a VLAN",
            Packet {
                vlans: vec![0x8100],
                ..syn.clone()
            },
        ),
        (
            "in two",
            Packet {
                vlans: vec![0x88a8, 0x8100],
                ..syn.clone()
            },
        ),
        (
            "in a jumbo frame",
            Packet {
                payload: 8900,
                ..syn.clone()
            },
        ),
        ("over IPv6", syn6.clone()),
        (
            "over IPv6 in a VLAN",
            Packet {
                vlans: vec![0x8100],
                ..syn6.clone()
            },
        ),
    ];
    let passed = [
        (
            "an allowed SYN",
            Packet::tcp("10.9.0.77:40000", "10.9.0.1:36367", SYN),
        ),
        (
            "an allowed SYN over IPv6",
            Packet::tcp("[fd00::77]:40000", "[fd00::1]:36367", SYN),
        ),
        (
            "a SYN that is only being forwarded",
            stranger("10.9.0.2:36367", SYN),
        ),
        (
            "the same over IPv6",
            Packet::tcp("[fd01::5]:40000", "[fd00::2]:36367", SYN),
        ),
        ("a SYN-ACK", stranger("10.9.0.1:36367", SYN | ACK)),
        ("an ACK", stranger("10.9.0.1:36367", ACK)),
        ("a reset", stranger("10.9.0.1:36367", RST)),
        ("a SYN with FIN", stranger("10.9.0.1:36367", SYN | FIN)),
        ("a SYN to a handshake port", stranger("10.9.0.1:6301", SYN)),
        ("a SYN to a notify port", stranger("10.9.0.1:61005", SYN)),
        (
            "RoCEv2",
            Packet {
                protocol: 17,
                payload: 4096,
                ..stranger("10.9.0.1:4791", SYN)
            },
        ),
        (
            "UDP to the discovery port",
            Packet {
                protocol: 17,
                ..syn.clone()
            },
        ),
        (
            "the same over IPv6",
            Packet {
                protocol: 17,
                ..syn6.clone()
            },
        ),
        (
            "an IPv6 extension header",
            Packet {
                protocol: 60,
                ..syn6.clone()
            },
        ),
        (
            "a later fragment",
            Packet {
                ipv4_fragment: 185,
                ..syn.clone()
            },
        ),
        (
            "an unknown frame type",
            Packet {
                vlans: vec![0x8915],
                ..syn.clone()
            },
        ),
    ];
    for (what, packet) in &dropped {
        assert!(!program.passes(&packet.bytes()), "{what}");
    }
    for (what, packet) in &passed {
        assert!(program.passes(&packet.bytes()), "{what}");
    }
    for frame in [syn.bytes(), syn6.bytes()] {
        assert!(
            (14..frame.len()).all(|length| program.passes(&frame[..length])),
            "a truncated SYN"
        );
    }
    assert_eq!(
        proxy
            .metric(&format!("{DROPPED} reason=discovery_not_allowed"))
            .await,
        dropped.len() as f64
    );

    let client = |source| Packet::tcp(source, "10.9.0.1:30000", SYN).bytes();
    assert!(program.passes(&client("10.8.0.5:1")));
    let refused = (0..50)
        .filter(|_| !program.passes(&client("10.8.0.5:2")))
        .count();
    assert!(refused > 25 && program.passes(&client("10.8.0.6:1")));
    assert_eq!(
        proxy.metric(&format!("{DROPPED} reason=syn_rate")).await,
        refused as f64
    );
    eventually("its bucket has refilled", async || {
        program.passes(&client("10.8.0.5:3"))
    })
    .await;

    host.run("ip address add 10.9.0.2/24 dev eth");
    eventually("a new address is guarded", async || {
        !program.passes(&stranger("10.9.0.2:36367", SYN).bytes())
    })
    .await;
}

#[tokio::test]
async fn kernel_keeps_it_attached_across_takeovers_and_not_after_a_kill() {
    let Some(cgroup) = privileged() else { return };
    let (host, _far) = host();
    let _inside = host.enter();
    let first = guarded(&cgroup, Ports::free(), "--linger --client-timeout-secs 600")
        .started()
        .await;
    let _upload = raw(
        first.ports.clients,
        format!("{COMPLETIONS} HTTP/1.1\r\ncontent-length: 9\r\n\r\n"),
    )
    .await;
    let (first_id, mode) = host.xdp_on("eth").unwrap();
    assert_eq!(mode, 1, "veth has native XDP");

    let second = guarded(&cgroup, first.ports, "--takeover");
    first.process.logs("draining").await;
    assert_ne!(host.xdp_on("eth").unwrap().0, first_id);
    drop(second);
    eventually("the first one's program is back", async || {
        host.xdp_on("eth").unwrap().0 == first_id
    })
    .await;

    let third = guarded(&cgroup, first.ports, "--takeover");
    third.process.logs("serves on").await;
    // The upload keeps the first one draining, though it will never serve again.
    first.process.signal(Signal::TERM);
    first.process.logs("shutting down").await;
    assert_ne!(host.xdp_on("eth").unwrap().0, first_id);
    drop(third);
    eventually("it is gone", async || host.xdp_on("eth").is_none()).await;
}

#[tokio::test]
async fn kernel_never_replaces_another_program_and_falls_back_to_generic() {
    let Some(cgroup) = privileged() else { return };
    let host = Netns::create();
    let _inside = host.enter();
    let _owner = guarded(&cgroup, Ports::free(), "--xdp-interface lo")
        .started()
        .await;
    let attached = host.xdp_on("lo").unwrap();
    assert_eq!(attached.1, 2, "loopback has only generic XDP");

    let mut required = guarded(&cgroup, Ports::free(), "--xdp-interface lo --takeover");
    assert!(!required.process.exit().await.success());
    assert!(
        required
            .process
            .log()
            .contains("lo already has an XDP program")
    );
    let optional = guarded(&cgroup, Ports::free(), "--xdp-interface lo --ebpf auto")
        .started()
        .await;
    assert_eq!(
        optional
            .metrics()
            .await
            .values("pdproxy_ebpf_attached program=xdp"),
        [0.0]
    );
    assert_eq!(host.xdp_on("lo"), Some(attached));
}

/// The binary, seeing a sysfs in which `eth` is a VLAN on a port with an InfiniBand device.
fn with_rdma(cgroup: &Cgroup) -> Command {
    let script = r#"mount -t tmpfs none /sys/class && cd /sys/class &&
                    mkdir -p net/eth/lower_port net/port/device/infiniband/mlx5_0 && exec "$0" "$@""#;
    let mut command = cgroup.command("unshare");
    command.args(["--mount", "sh", "-c", script, BINARY]);
    command
}

#[tokio::test]
async fn kernel_refuses_an_rdma_interface_unless_told_otherwise() {
    let Some(cgroup) = privileged() else { return };
    let (host, _far) = host();
    let _inside = host.enter();
    let refused = Proxy::spawn(with_rdma(&cgroup), Ports::free(), "--xdp-interface eth")
        .started()
        .await;
    refused.process.logs("eth carries RDMA (mlx5_0)").await;
    assert_eq!(host.xdp_on("eth"), None);
    let _told = Proxy::spawn(
        with_rdma(&cgroup),
        Ports::free(),
        "--xdp-interface eth --xdp-allow-rdma",
    )
    .started()
    .await;
    assert!(host.xdp_on("eth").is_some());
}

fn doctor(mut command: Command, flags: &[String]) -> (bool, String) {
    let output = command.arg("doctor").args(flags).output().unwrap();
    let words: Vec<_> = std::str::from_utf8(&output.stdout)
        .unwrap()
        .split(' ')
        .filter(|word| !word.is_empty())
        .collect();
    (output.status.success(), words.join(" "))
}

#[tokio::test]
async fn kernel_doctor_names_each_miss_with_its_fix_and_attaches_nothing() {
    let Some(cgroup) = privileged() else { return };
    let (host, _far) = host();
    let _inside = host.enter();
    let ports = Ports::free();
    let flags = [ports.flags(), vec!["--xdp-interface=eth".into()]].concat();
    let (_, report) = doctor(cgroup.command(BINARY), &flags);
    for line in [
        "ok CAP_BPF held",
        "ok cgroup v2 /",
        "ok sk_reuseport loads",
        "ok xdp loads",
        "ok eth no RDMA, no XDP program",
        "is free",
    ] {
        assert!(report.contains(line), "{line} is not in {report}");
    }
    assert_eq!(host.xdp_on("eth"), None);

    let (passed, report) = doctor(with_rdma(&cgroup), &flags);
    assert!(
        !passed
            && report.contains("MISS eth RDMA (mlx5_0), no XDP program\n fix: name an interface"),
        "{report}"
    );
    let taken = std::net::TcpListener::bind(ports.metrics).unwrap();
    let nobody = Nobody::new();
    let (passed, report) = doctor(nobody.command(Command::new("setpriv"), "-all"), &flags);
    assert!(
        !passed
            && report.contains("MISS CAP_BPF not held\n fix: add BPF")
            && report.contains("change --prometheus-port"),
        "{report}"
    );

    drop(taken);
    let _running = guarded(&cgroup, ports, "").started().await;
    let (_, report) = doctor(cgroup.command(BINARY), &flags);
    assert!(
        report.contains("replace it with --takeover")
            && report.contains("ok eth no RDMA, has an XDP program"),
        "{report}"
    );
}
