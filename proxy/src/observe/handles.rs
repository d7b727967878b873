//! Caches the handles of the series that a shard records for every request.
//!
//! Finding a series by its name and labels costs more than recording to it, so each is found once.

use std::{
    cell::{RefCell, RefMut},
    ptr,
    time::Duration,
};

use metrics::{Counter, Histogram, Label, counter, histogram};

/// One metric's series, by up to two labels' values. There are a few dozen at most.
pub(crate) struct Handles<T> {
    name: &'static str,
    labels: &'static [&'static str],
    known: RefCell<Vec<([&'static str; 2], T)>>,
}

impl<T> Handles<T> {
    pub const fn new(name: &'static str, labels: &'static [&'static str]) -> Self {
        Self {
            name,
            labels,
            known: RefCell::new(Vec::new()),
        }
    }

    fn find(&self, values: &[&'static str], register: impl Fn(Vec<Label>) -> T) -> RefMut<'_, T> {
        let key = [0, 1].map(|index| values.get(index).copied().unwrap_or_default());
        let mut known = self.known.borrow_mut();
        // Labels are literals, so addresses tell them apart. Equal ones at two addresses get two
        // handles of the same series.
        let is_same = |other: &[&str; 2]| (0..2).all(|at| ptr::eq(other[at], key[at]));
        let found = known.iter().position(|(other, _)| is_same(other));
        let index = found.unwrap_or_else(|| {
            let pairs = self.labels.iter().zip(key);
            let labels = pairs.map(|(name, value)| Label::from_static_parts(name, value));
            known.push((key, register(labels.collect())));
            known.len() - 1
        });
        RefMut::map(known, |known| &mut known[index].1)
    }
}

impl Handles<Counter> {
    pub fn add(&self, values: &[&'static str], amount: u64) {
        let counter = self.find(values, |labels| counter!(self.name, labels));
        counter.increment(amount);
    }
}

impl Handles<Histogram> {
    pub fn record(&self, values: &[&'static str], length: Duration) {
        let histogram = self.find(values, |labels| histogram!(self.name, labels));
        histogram.record(length);
    }
}
