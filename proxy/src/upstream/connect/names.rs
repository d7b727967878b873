//! Looks up the names of workers, and remembers the answers.
//!
//! A resolver that loses a query asks again only after 5 s, which is longer than a connection may
//! take. So when a lookup is slow or fails, the last good answer is used, and no worker is blamed.

use std::{
    io,
    net::{SocketAddr, ToSocketAddrs},
    num::NonZeroUsize,
    sync::{Arc, LazyLock, Mutex},
    time::Duration,
};

use lru::LruCache;
use tokio::{
    sync::watch,
    task::spawn_blocking,
    time::{Instant, timeout_at},
};

use crate::util::lock;

/// A lookup serves all connections that open this soon after it began.
const REUSE_FOR: Duration = Duration::from_secs(1);
/// How long a lookup is waited for if there is an earlier answer to use instead.
const SLOW_AFTER: Duration = Duration::from_millis(250);
/// How long an earlier answer stands in for failing lookups. A name may be gone for good, and its
/// address be given to another host.
const MAX_STALE: Duration = Duration::from_secs(300);
const MAX_NAMES: NonZeroUsize = NonZeroUsize::new(16_384).unwrap();

/// Their ports are 0.
type Addresses = Arc<[SocketAddr]>;
type NameAnswer = Result<Addresses, Arc<io::Error>>;

/// All threads share the answers, so a shard can use what the prober has found.
pub(super) async fn resolve(name: &str) -> NameAnswer {
    static CACHE: LazyLock<NameCache> = LazyLock::new(NameCache::new);
    let ask = |name: &str| Ok((name, 0).to_socket_addrs()?.collect());
    CACHE.resolve(name, Instant::now(), ask).await
}

/// The latest lookup of each name. A name has at most one running.
struct NameCache(Mutex<LruCache<Box<str>, Lookup>>);

#[derive(Clone)]
struct Lookup {
    began: Instant,
    answer: watch::Receiver<Option<NameAnswer>>,
    fallback: Option<Fallback>,
}

#[derive(Clone)]
struct Fallback {
    addresses: Addresses,
    expires: Instant,
}

impl NameCache {
    fn new() -> Self {
        Self(Mutex::new(LruCache::new(MAX_NAMES)))
    }

    /// `ask` blocks, and runs on a helper thread. The caller bounds the wait for a first answer.
    async fn resolve(
        &self,
        name: &str,
        now: Instant,
        ask: impl FnOnce(&str) -> io::Result<Addresses> + Send + 'static,
    ) -> NameAnswer {
        let (mut lookup, sender) = self.join_or_begin(name, now);
        if let Some(sender) = sender {
            let name = name.to_owned();
            spawn_blocking(move || sender.send(Some(ask(&name).map_err(Arc::new))));
        }
        let Some(fallback) = lookup.fallback.take() else {
            return lookup.wait().await;
        };
        match timeout_at(lookup.began + SLOW_AFTER, lookup.wait()).await {
            Ok(Ok(addresses)) => Ok(addresses),
            Ok(Err(_)) | Err(_) => Ok(fallback.addresses),
        }
    }

    /// Returns a sender too if the lookup is new, and the caller must run it.
    fn join_or_begin(
        &self,
        name: &str,
        now: Instant,
    ) -> (Lookup, Option<watch::Sender<Option<NameAnswer>>>) {
        let mut lookups = lock(&self.0);
        let fallback = match lookups.get(name) {
            Some(latest) if latest.is_running() || now < latest.began + REUSE_FOR => {
                return (latest.clone(), None);
            }
            latest => latest.and_then(|latest| latest.next_fallback(now)),
        };
        let (sender, answer) = watch::channel(None);
        let lookup = Lookup {
            began: now,
            answer,
            fallback,
        };
        lookups.put(name.into(), lookup.clone());
        (lookup, Some(sender))
    }
}

impl Lookup {
    fn is_running(&self) -> bool {
        let has_sender = self.answer.has_changed().is_ok();
        has_sender && self.answer.borrow().is_none()
    }

    async fn wait(&mut self) -> NameAnswer {
        let answer = self.answer.wait_for(Option::is_some).await;
        let answer = answer.ok().and_then(|answer| answer.clone());
        answer.unwrap_or_else(|| Err(Arc::new(io::Error::other("the lookup was abandoned"))))
    }

    fn next_fallback(&self, now: Instant) -> Option<Fallback> {
        match &*self.answer.borrow() {
            Some(Ok(addresses)) => Some(Fallback {
                addresses: addresses.clone(),
                expires: now + MAX_STALE,
            }),
            _ => self.fallback.clone().filter(|old| now < old.expires),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;

    fn addresses(last: u8) -> Addresses {
        [SocketAddr::from(([127, 0, 0, last], 0))].into()
    }

    /// Resolves at `now`, with a resolver that gives `answer`, and lets the lookup end.
    async fn resolve_at(cache: &NameCache, now: Instant, answer: Option<u8>) -> Option<Addresses> {
        let ask = move |_: &str| answer.map(addresses).ok_or(io::Error::other("no answer"));
        let resolved = cache.resolve("worker", now, ask).await.ok();
        let _ = cache.join_or_begin("worker", now).0.wait().await;
        resolved
    }

    #[tokio::test]
    async fn an_answer_is_reused_then_renewed_and_outlasts_failures_for_a_time() {
        let (cache, start) = (NameCache::new(), Instant::now());
        for (seconds, answer, expected) in [
            (100, None, None),
            (101, Some(1), Some(1)),
            (101, Some(2), Some(1)),
            (102, Some(2), Some(2)),
            (5000, None, Some(2)),
            (5299, None, Some(2)),
            (5300, None, None),
        ] {
            let resolved = resolve_at(&cache, start + Duration::from_secs(seconds), answer).await;
            assert_eq!(resolved, expected.map(addresses), "at {seconds} s");
        }
    }

    #[tokio::test]
    async fn a_slow_lookup_is_not_waited_for_or_repeated() {
        let (cache, start) = (NameCache::new(), Instant::now());
        resolve_at(&cache, start, Some(1)).await;
        let (_release, released) = mpsc::channel::<()>();
        let slow = move |_: &str| {
            let _ = released.recv_timeout(Duration::from_secs(60));
            Ok(addresses(2))
        };
        let resolved = cache.resolve("worker", start + REUSE_FOR, slow).await;
        assert_eq!(resolved.unwrap(), addresses(1));
        let resolved = cache.resolve("worker", start + 9 * REUSE_FOR, |_| Ok(addresses(3)));
        assert_eq!(resolved.await.unwrap(), addresses(1));
    }
}
