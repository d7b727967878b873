//! Requests that go to several workers at once.

pub(crate) mod broadcast;
pub(crate) mod models;
pub(crate) mod stored;

pub(crate) use self::models::learn_models;
