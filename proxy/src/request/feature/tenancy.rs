//! Holds a request to its tenant's limits, and to its tenant's models, cache and responses.

use hyper::http::request::Parts;

use crate::{
    body::Api,
    connector::TenantMark,
    error::Error,
    request::{Feature, Forward, Input, Request, headers},
    scheduler::Tenant,
};

pub(super) struct TenantLimits;

impl Feature for TenantLimits {
    /// A tenant at its limit can still list models, and get or cancel the responses that it has open.
    fn admit(&self, request: &mut Request, how: &Forward, _: &Parts) -> Result<(), Error> {
        if let Some(tenant) = &request.tenant
            && (how.uses_engine() || matches!(how, Forward::AnyWorker))
        {
            request.open = Some(tenant.admit(how.uses_engine())?);
        }
        Ok(())
    }
}

pub(super) struct TenantScopes;

impl Feature for TenantScopes {
    fn prepare(&self, request: &mut Request, input: &mut Input) -> Result<(), Error> {
        request
            .tenant
            .as_ref()
            .map_or(Ok(()), |tenant| apply(tenant, input))
    }
}

/// Checks the model and the stored response, and replaces whatever the client has said about its
/// priority, its salt and its media's ids.
fn apply(tenant: &Tenant, input: &mut Input) -> Result<(), Error> {
    let (model, uses_engine) = (input.model(), input.how.uses_engine());
    if (uses_engine || model.is_some()) && !tenant.may_use(model.as_deref()) {
        return Err(Error::NotForTenant(
            "the request must name one of the tenant's models",
        ));
    }
    input.owner = Some(TenantMark(tenant.hash));
    let owner = (input.stored_response()).and_then(TenantMark::in_response_id);
    if owner.is_some() && owner != input.owner {
        return Err(Error::NoSuchResponse);
    }
    // vLLM serves the lowest first.
    let priority = -i32::from(tenant.settings.priority);
    input.headers.insert(headers::PRIORITY, priority.into());
    // Messages has only the header. A worker's own route may take no member that it does not know.
    let takes_priority = !matches!(
        input.how,
        Forward::Passed | Forward::Generate(Api::Messages)
    );
    let Some(body) = input.json_mut() else {
        return Ok(());
    };
    if body
        .adapter()
        .is_some_and(|name| !tenant.may_use(name.as_deref()))
    {
        return Err(Error::NotForTenant(
            "lora_path must name one of the tenant's models",
        ));
    }
    // Routes that use no engine fill the API server's cache of media too.
    if !body.scope_media(&tenant.cache_scope) {
        let problem = "the media have more than 4,096 ids, or more than 512 KiB of them";
        return Err(Error::BadRequest(problem.into()));
    }
    if uses_engine && (takes_priority || body.has_priority()) {
        body.set_priority(priority);
    }
    if uses_engine && !body.scope_prefixes(&tenant.cache_scope) {
        return Err(Error::BadRequest("cache_salt is too long".into()));
    }
    Ok(())
}
