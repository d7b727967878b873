//! Finds MoRI-IO workers whose ports collide. Each GPU binds one handshake and one notify port on
//! all interfaces, at an offset from the registered bases.

use std::{collections::HashMap, ops::Range};

use crate::{
    fleet::WorkerSpec,
    net::{Endpoint, Host},
};

/// Limits a worker's warnings. Each names one other worker, and a host may have hundreds.
const MAX_WARNINGS: usize = 8;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct PortReport {
    /// Describes each collision that is certain, and how to fix it.
    pub warnings: Vec<String>,
    /// Whether a notify message for one of the worker's ranks could reach something else, or has no
    /// known address.
    pub notify_is_unsafe: bool,
}

struct PortRange<'a> {
    index: usize,
    endpoint: &'a Endpoint,
    setting: &'static str,
    certain: Range<u32>,
    possible: Range<u32>,
}

fn overlap(a: &Range<u32>, b: &Range<u32>) -> bool {
    a.start < b.end && b.start < a.end
}

/// Returns one report for each worker, in the same order.
pub(crate) fn find_collisions(specs: &[&WorkerSpec]) -> Vec<PortReport> {
    let mut reports = vec![PortReport::default(); specs.len()];
    let mut hosts: HashMap<&Host, Vec<PortRange<'_>>> = HashMap::new();
    for (index, spec) in specs.iter().enumerate() {
        let Some(moriio) = &spec.moriio else { continue };
        // A registration alone does not say how many ranks are on its host: one, or all.
        let most = moriio.ranks_per_node();
        let least = if moriio.span.is_some() { most } else { 1 };
        for first_on_node in (0..spec.dp_size).step_by(most.into()) {
            let Some((host, _)) = moriio.locate(first_on_node) else {
                reports[index].notify_is_unsafe = true;
                continue;
            };
            for (setting, base) in [
                ("handshake_port", u32::from(moriio.handshake_port)),
                ("notify_port", u32::from(moriio.notify_port)),
            ] {
                let range = |ranks| base..base + u32::from(ranks) * u32::from(moriio.tp_size);
                hosts.entry(host).or_default().push(PortRange {
                    index,
                    endpoint: &spec.endpoint,
                    setting,
                    certain: range(least),
                    possible: range(most),
                });
            }
        }
    }

    for ranges in hosts.values_mut() {
        ranges.sort_by_key(|range| range.possible.start);
        for (position, low) in ranges.iter().enumerate() {
            let above = ranges[position + 1..].iter();
            for high in above.take_while(|high| overlap(&low.possible, &high.possible)) {
                report(&mut reports[low.index], low, high);
                report(&mut reports[high.index], high, low);
            }
        }
    }
    reports.iter_mut().for_each(|report| report.warnings.sort());
    reports
}

fn report(report: &mut PortReport, own: &PortRange<'_>, other: &PortRange<'_>) {
    report.notify_is_unsafe |= own.setting == "notify_port";
    if overlap(&own.certain, &other.certain) && report.warnings.len() < MAX_WARNINGS {
        let width = own.possible.len().max(other.possible.len());
        report.warnings.push(format!(
            "its {} {} overlaps the {} {} of {} on the same host: use `pdproxy worker-config`, or \
             set every handshake_port and notify_port on a host at least {width} apart",
            own.setting, own.certain.start, other.setting, other.certain.start, other.endpoint,
        ));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fleet::worker::spec::NodeSpan;

    /// The first worker's report, beside a second one with its bases `distance` higher.
    fn beside(first: &WorkerSpec, host: &str, distance: u16) -> (usize, bool) {
        let second = WorkerSpec::for_test(&format!("{host}:8200"), 1, 1, distance);
        let report = &find_collisions(&[first, &second])[0];
        (report.warnings.len(), report.notify_is_unsafe)
    }

    fn sized(dp: u16, tp: u16) -> WorkerSpec {
        WorkerSpec::for_test("10.0.0.1:8100", dp, tp, 0)
    }

    #[test]
    fn only_certain_overlaps_warn_but_possible_ones_forbid_notify_messages() {
        assert_eq!(beside(&sized(1, 1), "10.0.0.1", 0), (2, true));
        assert_eq!(beside(&sized(1, 1), "10.0.0.2", 0), (0, false));
        assert_eq!(beside(&sized(1, 4), "10.0.0.1", 3), (2, true));
        assert_eq!(beside(&sized(1, 4), "10.0.0.1", 4), (0, false));
        assert_eq!(beside(&sized(2, 4), "10.0.0.1", 7), (0, true));
        assert_eq!(beside(&sized(2, 4), "10.0.0.1", 8), (0, false));
    }

    #[test]
    fn an_instance_on_named_nodes_claims_its_share_on_each() {
        let mut spec = sized(16, 1);
        let hosts = ["10.0.0.1", "10.0.0.2"]
            .map(|host| host.parse().unwrap())
            .into();
        spec.moriio.as_mut().unwrap().span = Some(NodeSpan {
            ranks_per_node: 8,
            hosts,
        });
        assert_eq!(beside(&spec, "10.0.0.2", 7), (2, true));
        assert_eq!(beside(&spec, "10.0.0.1", 8), (0, false));
    }

    #[test]
    fn a_handshake_range_can_collide_with_a_notify_range() {
        let mut spec = sized(1, 8);
        spec.moriio.as_mut().unwrap().notify_port = 6305;
        let report = &find_collisions(&[&spec])[0];
        assert!(report.warnings[0].contains("handshake_port 6301 overlaps the notify_port 6305"));
        assert!(report.notify_is_unsafe);
    }
}
