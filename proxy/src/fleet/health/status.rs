//! Decides a worker's health from its probes and its legs. Failed probes mark a worker down, and
//! failed legs eject it for a time even if its probes pass.

use tokio::time::Instant;

use crate::config::{Breaker, HealthChecks};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum HealthStatus {
    /// The worker's `/health` has not answered 200 yet.
    #[default]
    Starting,
    Healthy,
    /// The worker's probes fail.
    Down,
    /// The worker's probes pass, but its legs failed.
    Ejected,
}

impl HealthStatus {
    pub fn passes_probes(self) -> bool {
        matches!(self, Self::Healthy | Self::Ejected)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Starting => "starting",
            Self::Healthy => "healthy",
            Self::Down => "down",
            Self::Ejected => "ejected",
        }
    }
}

#[derive(Debug, Default)]
pub(crate) struct Health {
    pub status: HealthStatus,
    /// The number of probes in a row that contradict `status`.
    contrary_probes: u32,
    failed_legs: u32,
    /// When a failed leg was last reported.
    last_failed_leg: Option<Instant>,
    /// When the latest of the reported legs really failed.
    latest_failure: Option<Instant>,
    /// After an ejection, one failure ejects the worker again until this many legs have succeeded.
    probation: u32,
    /// When the worker last became healthy.
    healthy_since: Option<Instant>,
    /// Whether nothing listened on its port at the last probe.
    refused_last_probe: bool,
}

impl Health {
    /// Starts from the status that another process found. An ejection runs its full time again.
    pub fn inherited(status: HealthStatus) -> Self {
        let last_failed_leg = (status == HealthStatus::Ejected).then(Instant::now);
        Self {
            status,
            last_failed_leg,
            ..Self::default()
        }
    }

    pub fn probe_passed(&mut self, checks: &HealthChecks, breaker: &Breaker, now: Instant) {
        self.refused_last_probe = false;
        let ejection_is_over = self
            .last_failed_leg
            .is_none_or(|at| now >= at + breaker.ejection);
        match self.status {
            HealthStatus::Down => {
                self.contrary_probes += 1;
                if self.contrary_probes >= checks.success_threshold {
                    *self = Self::default();
                    self.become_healthy(now);
                }
            }
            HealthStatus::Healthy => self.contrary_probes = 0,
            HealthStatus::Ejected if !ejection_is_over => self.contrary_probes = 0,
            HealthStatus::Starting | HealthStatus::Ejected => self.become_healthy(now),
        }
    }

    pub fn probe_failed(&mut self, checks: &HealthChecks, was_refused: bool) {
        self.refused_last_probe = was_refused;
        match self.status {
            HealthStatus::Starting | HealthStatus::Down => self.contrary_probes = 0,
            HealthStatus::Healthy | HealthStatus::Ejected => {
                self.contrary_probes += 1;
                if self.contrary_probes >= checks.failure_threshold {
                    self.enter(HealthStatus::Down);
                }
            }
        }
    }

    /// A failure is reported once its retry has output, which can be minutes after `failed_at`. A failure
    /// from before the worker's last recovery is ignored, or old failures would keep ejecting it.
    pub fn leg_failed(&mut self, breaker: &Breaker, failed_at: Instant, now: Instant) {
        let is_outdated = Some(failed_at) < self.healthy_since;
        if self.status != HealthStatus::Healthy || breaker.disabled || is_outdated {
            return;
        }
        self.latest_failure = self.latest_failure.max(Some(failed_at));
        let previous = self.last_failed_leg.replace(now);
        if previous.is_some_and(|at| now > at + breaker.window) {
            self.failed_legs = 0;
            self.probation = 0;
        }
        self.failed_legs += 1;
        if self.probation > 0 || self.failed_legs >= breaker.failure_threshold {
            self.eject(breaker, now);
        }
    }

    /// The ejection's time runs from `from`.
    pub fn eject(&mut self, breaker: &Breaker, from: Instant) {
        if self.status == HealthStatus::Healthy {
            (self.status, self.last_failed_leg) = (HealthStatus::Ejected, Some(from));
            (self.failed_legs, self.probation) = (0, breaker.success_threshold);
        }
    }

    /// A leg that ended before the last failure does not show that the worker has recovered.
    pub fn leg_succeeded(&mut self, ended_at: Instant) {
        if self.status == HealthStatus::Healthy && Some(ended_at) >= self.latest_failure {
            self.failed_legs = 0;
            self.probation = self.probation.saturating_sub(1);
        }
    }

    /// Whether the worker is down because its server no longer listens.
    pub fn has_stopped(&self) -> bool {
        self.status == HealthStatus::Down && self.refused_last_probe
    }

    /// False when a good leg would change nothing.
    pub fn has_recent_failures(&self) -> bool {
        self.failed_legs > 0 || self.probation > 0
    }

    fn become_healthy(&mut self, now: Instant) {
        self.enter(HealthStatus::Healthy);
        self.healthy_since = Some(now);
    }

    fn enter(&mut self, status: HealthStatus) {
        self.status = status;
        self.contrary_probes = 0;
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::{HealthStatus::*, *};
    use crate::config::command_line::Config;

    /// `p` and `x` are a good and a failed probe, `s` and `f` a good and a failed leg, `.` a second.
    /// `S` and `F` are legs that ended at the start, and are only reported now.
    fn after(flags: &str, events: &str) -> HealthStatus {
        let config = Config::for_test(flags);
        let (mut health, mut now) = (Health::default(), Instant::now());
        let start = now;
        for event in events.chars() {
            match event {
                'p' => health.probe_passed(&config.health, &config.breaker, now),
                'x' => health.probe_failed(&config.health, false),
                's' => health.leg_succeeded(now),
                'S' => health.leg_succeeded(start),
                'f' => health.leg_failed(&config.breaker, now, now),
                'F' => health.leg_failed(&config.breaker, start, now),
                _ => now += Duration::from_secs(1),
            }
        }
        health.status
    }

    #[test]
    fn probes_admit_at_once_and_then_go_by_the_thresholds() {
        assert_eq!(after("", "xxx"), Starting);
        assert_eq!(after("", "xxxp"), Healthy);
        assert_eq!(after("", "pxpx"), Healthy);
        assert_eq!(after("", "pxx"), Down);
        assert_eq!(after("", "pxxpxp"), Down);
        assert_eq!(after("", "pxxpp"), Healthy);
        assert_eq!(after("--health-failure-threshold 3", "pxx"), Healthy);
        assert_eq!(after("--health-success-threshold 1", "pxxp"), Healthy);
    }

    #[test]
    fn failed_legs_eject_only_in_a_row_and_for_a_time() {
        assert_eq!(after("", "pffsff"), Healthy);
        assert_eq!(after("", "pfff..p"), Ejected);
        assert_eq!(after("", "pfff...p"), Healthy);
        assert_eq!(after("", "pfff...psf"), Ejected);
        assert_eq!(after("", "pfff...pssf"), Healthy);
        assert_eq!(after("--cb-window-duration-secs 1", "pff..f"), Healthy);
        assert_eq!(after("--disable-circuit-breaker", "pffffff"), Healthy);
    }

    #[test]
    fn a_leg_that_is_reported_late_does_not_undo_what_happened_since() {
        assert_eq!(after("", "p.FFF"), Ejected);
        assert_eq!(after("", "p.FFF...pFFF"), Healthy);
        assert_eq!(after("", "p.xxppFFF"), Healthy);
        assert_eq!(after("", "p.fSfSf"), Ejected);
        assert_eq!(after("", "p.FSFSF"), Healthy);
    }
}
