//! The values of tenants' counters. All processes of a takeover read and write this form, so add only members that
//! have a default.

use std::{collections::BTreeMap, net::IpAddr};

use metrics::{Label, counter};
use serde::{Deserialize, Serialize};

/// A series that no process has any more is exported for this many seconds, so that its last value is scraped.
const KEPT_FOR: u64 = 3600;
/// A new series shows 0 for at most this many seconds after its first scrape.
const ZERO_FOR: u64 = 300;

/// A series' name and labels.
pub(super) type Key = (String, Vec<(String, String)>);

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(from = "Vec<(Key, Total)>", into = "Vec<(Key, Total)>")]
pub(super) struct Table(BTreeMap<Key, Total>);

#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Total {
    value: u64,
    /// Times are in seconds since 1970.
    last_needed: u64,
    shown: Shown,
}

/// `increase` counts nothing of a series' first sample, so every scraper must see a 0 first. They all have once the
/// first of them is back.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Shown {
    #[default]
    Never,
    AsZero {
        to: IpAddr,
        since: u64,
    },
    AsItIs,
}

impl From<Vec<(Key, Total)>> for Table {
    fn from(totals: Vec<(Key, Total)>) -> Self {
        Self(totals.into_iter().collect())
    }
}

impl From<Table> for Vec<(Key, Total)> {
    fn from(table: Table) -> Self {
        table.0.into_iter().collect()
    }
}

impl Table {
    pub fn add(&mut self, key: Key, amount: u64, now: u64) {
        let total = self.0.entry(key).or_default();
        (total.value, total.last_needed) = (total.value.saturating_add(amount), now);
    }

    /// `scraper` is `None` for a reader that keeps no history, such as curl.
    pub fn note_reading(&mut self, scraper: Option<IpAddr>, now: u64) {
        self.0
            .retain(|_, total| now.saturating_sub(total.last_needed) < KEPT_FOR);
        let Some(scraper) = scraper else { return };
        for total in self.0.values_mut() {
            total.shown = match total.shown {
                Shown::Never => Shown::AsZero {
                    to: scraper,
                    since: now,
                },
                Shown::AsZero { to, since } if to != scraper && now.abs_diff(since) < ZERO_FOR => {
                    continue;
                }
                _ => Shown::AsItIs,
            };
        }
    }

    pub fn record(self, is_scraper: bool) {
        for ((name, labels), total) in self.0 {
            let labels: Vec<_> = labels
                .into_iter()
                .map(|(name, value)| Label::new(name, value))
                .collect();
            let is_shown = !is_scraper || total.shown == Shown::AsItIs;
            counter!(name, labels).absolute(if is_shown { total.value } else { 0 });
        }
    }
}

#[test]
fn every_scraper_sees_zero_first_and_no_value_falls() {
    let (mut table, key) = (Table::default(), || ("tokens".to_owned(), Vec::new()));
    let read = |table: &mut Table, scraper: Option<u8>, now| {
        table.note_reading(scraper.map(|last| [10, 0, 0, last].into()), now);
        let text = crate::observe::series::render_once(|| table.clone().record(scraper.is_some()));
        text.lines()
            .find_map(|line| line.strip_prefix("tokens ")?.parse::<u64>().ok())
    };
    table.add(key(), 5, 0);
    let readings = [
        (None, 1),
        (Some(1), 2),
        (Some(2), 9),
        (Some(1), 17),
        (Some(2), 24),
        (Some(3), 25),
        (Some(1), KEPT_FOR),
    ];
    let values = readings.map(|(scraper, now)| read(&mut table, scraper, now));
    assert_eq!(
        values,
        [Some(5), Some(0), Some(0), Some(5), Some(5), Some(5), None]
    );

    // The first scraper never comes back.
    table.add(key(), 7, 0);
    let values = [(1, 0), (2, ZERO_FOR - 1), (2, ZERO_FOR)]
        .map(|(scraper, now)| read(&mut table, Some(scraper), now));
    assert_eq!(values, [Some(0), Some(0), Some(7)]);
}

#[test]
fn the_stored_form_stays_readable() {
    let stored = r#"[[["a",[["tenant","t"]]],{"value":5,"last_needed":9,"shown":{"as_zero":{"to":"10.0.0.1","since":8}}}],[["b",[]],{"value":0,"last_needed":9,"shown":"as_it_is"}],[["c",[]],{"value":1,"last_needed":9,"shown":"never"}]]"#;
    let table: Table = serde_json::from_str(stored).unwrap();
    assert_eq!(serde_json::to_string(&table).unwrap(), stored);
}
