//! What the eBPF programs cost.

use super::{percentile, subject::Subject};
use crate::{
    harness::{
        eventually,
        netns::Netns,
        packet::{ACK, Packet, XdpProgram},
    },
    sim::Mode,
};

pub async fn xdp(subject: &Subject, rounds: usize) {
    let host = Netns::create();
    let _inside = host.enter();
    let running = Subject {
        flags: "--ebpf require --xdp-interface lo".to_owned(),
        ..subject.clone()
    }
    .start(Mode::Read, "")
    .await;
    eventually("workers are counted", async || {
        let metrics = running.proxy.metrics().await;
        metrics.find("pdproxy_ebpf_xdp_worker_packets_total") > Some(0.0)
    })
    .await;
    let program = XdpProgram::with_id(host.xdp_on("lo").expect("it is attached").0);

    let tcp = |source: &str, destination| Packet {
        payload: 1000,
        ..Packet::tcp(source, destination, ACK)
    };
    println!("| Packet that passes | ns, median of {rounds} rounds |\n|---|---|");
    for (name, packet) in [
        (
            "RoCEv2",
            Packet {
                protocol: 17,
                ..tcp("10.0.0.2:50000", "10.0.0.1:4791")
            },
        ),
        (
            "TCP from a worker, counted",
            tcp(
                &running.workers[0].config.address().to_string(),
                "127.0.0.1:40000",
            ),
        ),
        ("Other TCP", tcp("10.0.0.2:50000", "10.0.0.1:22")),
        (
            "Other TCP, IPv6 in a VLAN",
            Packet {
                vlans: vec![0x8100],
                ..tcp("[fd00::2]:50000", "[fd00::1]:22")
            },
        ),
    ] {
        let samples = (0..rounds).map(|_| program.time_to_pass(&packet.bytes()).as_nanos() as f64);
        println!(
            "| {name} | {} |",
            percentile(&samples.collect::<Vec<_>>(), 0.5)
        );
    }
}
