//! Builds `/status.json`, which the status page and `pdproxy status` both display.

mod condition;
mod departures;
mod document;
mod gather;
mod roles;
mod trends;
mod verdict;
mod worker_history;

pub(crate) use self::{
    document::{Level, Status, WorkerStatus},
    gather::StatusHistory,
};

pub(crate) const PATH: &str = "/status.json";
pub(super) const PAGE: &str = concat!(
    include_str!("page.html"),
    "<style>\n",
    include_str!("page.css"),
    "</style>\n<script>\n",
    include_str!("page.js"),
    "</script>\n",
);
