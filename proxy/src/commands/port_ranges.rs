//! Kubernetes and Linux each hand out ports from a range of their own. A proxy that listens in one
//! of these ranges works until its port happens to be handed out, so `doctor` warns about it.

use std::{fs, ops::RangeInclusive};

/// The API server's default `--service-node-port-range`. A node cannot see the actual one.
pub(super) const NODE_PORTS: RangeInclusive<u16> = 30000..=32767;

/// Whether the kernel may choose this port for an outgoing connection. The settings cover IPv6 too.
pub(super) fn is_ephemeral(port: u16) -> bool {
    let setting_has_port = |name: &str| {
        let text = fs::read_to_string(format!("/proc/sys/net/ipv4/{name}")).unwrap_or_default();
        let mut ranges = text.trim().split(',').filter_map(parse_range);
        ranges.any(|range| range.contains(&port))
    };
    setting_has_port("ip_local_port_range") && !setting_has_port("ip_local_reserved_ports")
}

/// Parses one port, or two with a dash or a tab between them.
fn parse_range(text: &str) -> Option<RangeInclusive<u16>> {
    let (first, last) = text.split_once(['-', '\t']).unwrap_or((text, text));
    Some(first.parse().ok()?..=last.parse().ok()?)
}
