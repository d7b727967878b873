//! These flags let teams share the fleet.

use std::path::PathBuf;

use clap::Args;
use hyper::header::HeaderName;
use ipnet::IpNet;

use crate::config::values;

#[derive(Clone, Debug, Args)]
pub(crate) struct Tenancy {
    /// TOML file that gives each team its keys, priority, weight and limits; it is read again when it changes
    #[arg(long, value_name = "PATH")]
    pub tenants_file: Option<PathBuf>,
    /// Header in which one of --trusted-gateways names the tenant, in place of a key
    #[arg(long, value_name = "HEADER", requires_all = ["tenants_file", "trusted_gateways"])]
    pub tenant_header: Option<HeaderName>,
    /// Networks whose --tenant-header is believed
    #[arg(long, value_name = "CIDR", num_args = 1.., value_delimiter = ',', value_parser = values::network, requires = "tenant_header")]
    pub trusted_gateways: Vec<IpNet>,
    /// Has no effect, as each tenant has its own cache_salt unless the file gives it a shared_cache
    #[arg(long, requires = "tenants_file")]
    tenant_cache_salt: bool,
    /// Count each model's tokens even without --tenants-file
    #[arg(long)]
    count_tokens: bool,
}

impl Tenancy {
    pub fn counts_tokens(&self) -> bool {
        self.count_tokens || self.tenants_file.is_some()
    }
}
