//! Looks up the service account that owns this daemon's Lease. Kubernetes deletes an object when its
//! owner is deleted, so an uninstalled release leaves no Leases for the next one to adopt.

use k8s_openapi::{
    api::core::v1::ServiceAccount, apimachinery::pkg::apis::meta::v1::OwnerReference,
};
use kube::{Api, Client, Resource};
use tokio::time::timeout;

use crate::discovery::kubernetes::{CALL_TIMEOUT, CallFailures};

pub(crate) struct LeaseOwner {
    accounts: Api<ServiceAccount>,
    name: String,
    known: Option<OwnerReference>,
    failures: CallFailures,
}

impl LeaseOwner {
    pub fn new(client: Client, name: String) -> Self {
        Self {
            accounts: Api::default_namespaced(client),
            name,
            known: None,
            failures: CallFailures::new("read_lease_owner"),
        }
    }

    /// Returns `None` if the lookup fails. The Lease is then written without an owner, so that the
    /// workers are still shared.
    pub async fn reference(&mut self) -> Option<OwnerReference> {
        if self.known.is_none() {
            match timeout(CALL_TIMEOUT, self.accounts.get_metadata(&self.name)).await {
                Ok(Ok(account)) => self.known = account.owner_ref(&()),
                Ok(Err(error)) => self.failures.record(error),
                Err(late) => self.failures.record(late),
            }
        }
        self.known.clone()
    }

    /// A refused token can mean that the account was deleted. If it is created again it has another
    /// UID, and Kubernetes would delete a Lease that named the old one.
    pub fn note_failed_write(&mut self, error: &kube::Error) {
        if matches!(error, kube::Error::Api(status) if status.code == 401) {
            self.known = None;
        }
    }
}
