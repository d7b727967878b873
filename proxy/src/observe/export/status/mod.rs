//! Builds `/status.json`, which the status page and `pdproxy status` both display.

mod departures;
mod document;
mod gather;
mod trends;

pub(crate) use self::{
    document::{Status, WorkerStatus},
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
