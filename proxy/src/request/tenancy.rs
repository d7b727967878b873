//! Applies a tenant's settings to its request, and sets up the meter.

use std::sync::Arc;

use bytes::Bytes;
use hyper::header::CONTENT_LENGTH;
use serde_json::Value;

use super::{
    context::ShardContext,
    headers,
    input::{Forward, Input},
};
use crate::{
    body::Api,
    config::Tenancy,
    connector::TenantMark,
    error::Error,
    generation::Answer,
    scheduler::{OpenRequest, Tenant},
    stream::{Meter, UNLISTED},
};

/// Counts the request against its tenant's limits. This comes before its body is read.
pub(super) fn admit(
    flags: &Tenancy,
    tenant: Option<&Arc<Tenant>>,
    how: &Forward,
) -> Result<Option<OpenRequest>, Error> {
    let tenant = tenant.filter(|_| flags.counts_tokens() && how.uses_engine());
    tenant.map(Tenant::admit).transpose()
}

/// Checks the model and the stored response, and replaces whatever the client has said about its
/// priority, its salt and its media's ids.
pub(super) fn apply(tenant: &Tenant, request: &mut Input) -> Result<(), Error> {
    let (model, uses_engine) = (request.model(), request.how.uses_engine());
    if (uses_engine || model.is_some()) && !tenant.may_use(model.as_deref()) {
        return Err(Error::NotForTenant(
            "the request must name one of the tenant's models",
        ));
    }
    request.owner = Some(TenantMark(tenant.hash));
    let owner = (request.stored_response()).and_then(TenantMark::in_response_id);
    if owner.is_some() && owner != request.owner {
        return Err(Error::NoSuchResponse);
    }
    // vLLM serves the lowest first.
    let priority = -i32::from(tenant.settings.priority);
    request.headers.insert(headers::PRIORITY, priority.into());
    // Messages has only the header. A worker's own route may take no member that it does not know.
    let takes_priority = !matches!(
        request.how,
        Forward::Passed | Forward::Generate(Api::Messages)
    );
    let Some(body) = request.json_mut() else {
        return Ok(());
    };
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

/// Until its true size is known, a request is charged for its estimated prompt.
pub(super) fn start_meter(
    context: &ShardContext,
    mut open_request: Option<OpenRequest>,
    request: &mut Input,
) -> Meter {
    let mut meter = Meter::default();
    meter.estimated_prompt = request.for_planner().prompt_tokens();
    meter.model = request
        .model()
        .map(|name| match context.fleet.snapshot().is_listed(&name) {
            true => name.into_owned(),
            false => UNLISTED.to_owned(),
        });
    if let Some(open_request) = &mut open_request {
        open_request.charge(meter.estimated_prompt);
        if let Some((api, body)) = request
            .api()
            .filter(|_| request.streams)
            .zip(request.json_mut())
        {
            meter.hides_usage = body.ask_for_usage(api);
        }
    }
    meter.open_request = open_request;
    meter
}

/// Leaves only the tenant's models in an answer to `/v1/models`.
pub(super) fn hide_other_models(tenant: &Tenant, answer: &mut Answer) {
    let json = answer
        .body()
        .whole()
        .filter(|_| tenant.is_limited_to_some_models());
    let Some(Ok(mut list)) = json.map(serde_json::from_slice::<Value>) else {
        return;
    };
    if let Some(Value::Array(models)) = list.get_mut("data") {
        models.retain(|model| tenant.may_use(model["id"].as_str()));
        answer.headers_mut().remove(CONTENT_LENGTH);
        *answer.body_mut() = Bytes::from(list.to_string()).into();
    }
}
