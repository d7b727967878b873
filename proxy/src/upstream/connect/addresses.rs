//! Connects to one of a host's addresses, and chooses which error to report if none works.

use std::{io, time::Duration};

use futures_util::{StreamExt, stream::FuturesUnordered};
use rustix::io::Errno;
use tokio::time::timeout;

/// A dropped SYN gives no error, so the next address is tried after this long, beside the earlier
/// ones. The caller's time limit thus also bounds how many attempts are open.
const NEXT_ADDRESS_AFTER: Duration = Duration::from_millis(250);

/// Returns the first connection that opens. The error is `None` if there was no address to try.
pub(super) async fn connect_to_any<A, T, F: Future<Output = io::Result<T>>>(
    addresses: impl IntoIterator<Item = A>,
    connect: impl Fn(A) -> F,
) -> Result<T, Option<io::Error>> {
    let mut addresses = addresses.into_iter();
    let (mut attempts, mut errors) = (FuturesUnordered::new(), Vec::new());
    loop {
        attempts.extend(addresses.next().map(&connect));
        match timeout(NEXT_ADDRESS_AFTER, attempts.next()).await {
            Ok(Some(Ok(connected))) => return Ok(connected),
            Ok(Some(Err(error))) => errors.push(error),
            Ok(None) => return Err(errors.into_iter().min_by_key(Failure::of)),
            Err(_) => {}
        }
    }
}

/// Why an address failed, from the most telling to the least.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Failure {
    /// The address was never tried, so the worker may well be listening there.
    OutOfResources,
    Refused,
    Other,
    /// This host cannot use the address at all, as when IPv6 is off.
    Unusable,
}

impl Failure {
    fn of(error: &io::Error) -> Self {
        match Errno::from_io_error(error) {
            Some(Errno::MFILE | Errno::NFILE | Errno::NOBUFS | Errno::NOMEM) => {
                Self::OutOfResources
            }
            Some(Errno::CONNREFUSED) => Self::Refused,
            Some(Errno::ADDRNOTAVAIL | Errno::AFNOSUPPORT | Errno::NETUNREACH) => Self::Unusable,
            _ => Self::Other,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_silent_address_does_not_hide_the_next() {
        let connect = async |address| match address {
            "silent" => std::future::pending().await,
            "closed" => Err(Errno::CONNREFUSED.into()),
            _ => Ok(address),
        };
        let connected = connect_to_any(["silent", "closed", "open"], connect);
        let connected = timeout(Duration::from_secs(60), connected).await;
        assert_eq!(connected.unwrap().unwrap(), "open");
    }

    #[tokio::test]
    async fn the_most_telling_error_is_reported_in_either_order() {
        for (telling, other) in [
            (Errno::CONNREFUSED, Errno::ADDRNOTAVAIL),
            (Errno::CONNREFUSED, Errno::HOSTUNREACH),
            (Errno::HOSTUNREACH, Errno::ADDRNOTAVAIL),
            (Errno::MFILE, Errno::CONNREFUSED),
        ] {
            for errors in [[telling, other], [other, telling]] {
                let fail = async |errno: Errno| Err::<(), _>(errno.into());
                let error = connect_to_any(errors, fail).await.unwrap_err().unwrap();
                assert_eq!(Errno::from_io_error(&error), Some(telling));
            }
        }
    }
}
