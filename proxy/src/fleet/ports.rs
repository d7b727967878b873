//! Finds MoRI-IO workers whose ports collide. Each GPU binds one handshake and one notify port on
//! all interfaces, at an offset from the registered bases.

use std::{collections::HashMap, ops::Range};

use super::{Host, WorkerSpec};

/// Each warning names one other worker, and a host may have hundreds.
const MAX_WARNINGS: usize = 8;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct PortReport {
    /// Certain collisions, each with its cure.
    pub warnings: Vec<String>,
    /// A message to its notify ports could reach something else.
    pub notify_may_be_shared: bool,
}

struct Claim<'a> {
    index: usize,
    spec: &'a WorkerSpec,
    setting: &'static str,
    base: u32,
}

impl Claim<'_> {
    /// A registration does not say how many DP ranks are on this host: at least one.
    fn certain(&self) -> Range<u32> {
        self.base..self.base + u32::from(self.spec.moriio.tp_size)
    }

    /// At most all of them.
    fn possible(&self) -> Range<u32> {
        self.base..self.base + u32::from(self.spec.moriio.tp_size) * u32::from(self.spec.dp_size)
    }
}

fn overlap(a: Range<u32>, b: Range<u32>) -> bool {
    a.start < b.end && b.start < a.end
}

/// One report for each worker, in the same order.
pub(super) fn survey(specs: &[&WorkerSpec]) -> Vec<PortReport> {
    let mut hosts: HashMap<&Host, Vec<Claim<'_>>> = HashMap::new();
    for (index, &spec) in specs.iter().enumerate() {
        let moriio = &spec.moriio;
        let bases = [
            ("handshake_port", moriio.handshake_port),
            ("notify_port", moriio.notify_port),
        ];
        let claims = bases.map(|(setting, base)| Claim {
            index,
            spec,
            setting,
            base: base.into(),
        });
        hosts.entry(&moriio.host).or_default().extend(claims);
    }

    let mut reports = vec![PortReport::default(); specs.len()];
    for claims in hosts.values_mut() {
        claims.sort_by_key(|claim| claim.base);
        for (position, low) in claims.iter().enumerate() {
            let above = claims[position + 1..].iter();
            for high in above.take_while(|high| overlap(low.possible(), high.possible())) {
                report(&mut reports[low.index], low, high);
                report(&mut reports[high.index], high, low);
            }
        }
    }
    reports
}

fn report(report: &mut PortReport, own: &Claim<'_>, other: &Claim<'_>) {
    report.notify_may_be_shared |= own.setting == "notify_port";
    if overlap(own.certain(), other.certain()) && report.warnings.len() < MAX_WARNINGS {
        let width = own.possible().len().max(other.possible().len());
        report.warnings.push(format!(
            "its {} {} overlaps the {} {} of {} on the same host: in kv_connector_extra_config, \
             set every handshake_port and notify_port on a host at least {width} apart",
            own.setting, own.base, other.setting, other.base, other.spec.endpoint,
        ));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::role::Role;

    /// The first worker's report, beside a second one with its bases `distance` higher.
    fn beside(host: &str, dp: u16, tp: u16, distance: u16) -> (usize, bool) {
        let mut first = WorkerSpec::for_test(Role::Prefill, "10.0.0.1:8100");
        (first.dp_size, first.moriio.tp_size) = (dp, tp);
        let mut second = WorkerSpec::for_test(Role::Decode, &format!("{host}:8200"));
        second.moriio.handshake_port += distance;
        second.moriio.notify_port += distance;
        let report = &survey(&[&first, &second])[0];
        (report.warnings.len(), report.notify_may_be_shared)
    }

    #[test]
    fn only_certain_overlaps_warn_but_possible_ones_forbid_notify_messages() {
        assert_eq!(beside("10.0.0.1", 1, 1, 0), (2, true));
        assert_eq!(beside("10.0.0.2", 1, 1, 0), (0, false));
        assert_eq!(beside("10.0.0.1", 1, 4, 3), (2, true));
        assert_eq!(beside("10.0.0.1", 1, 4, 4), (0, false));
        assert_eq!(beside("10.0.0.1", 2, 4, 7), (0, true));
        assert_eq!(beside("10.0.0.1", 2, 4, 8), (0, false));
    }

    #[test]
    fn a_handshake_range_can_collide_with_a_notify_range() {
        let mut spec = WorkerSpec::for_test(Role::Prefill, "10.0.0.1:8100");
        (spec.moriio.tp_size, spec.moriio.notify_port) = (8, 6305);
        let report = &survey(&[&spec])[0];
        assert!(report.warnings[0].contains("handshake_port 6301 overlaps the notify_port 6305"));
        assert!(report.notify_may_be_shared);
    }
}
