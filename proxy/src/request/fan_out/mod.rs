//! Requests that go to several workers at once.

mod broadcast;
mod models;
pub(crate) mod stored;

use std::rc::Rc;

pub(crate) use self::models::learn_models;
use super::{forward, input::Input, kind::Forward, state::Request};
use crate::{
    generation::{Generation, LegSender},
    stream::Served,
};

pub(crate) async fn serve(request: &Rc<Request>, input: &Rc<Input>) -> Served {
    let sender = LegSender::new(request, input, None);
    let generation = Generation::first(request);
    if let Forward::All(effect) = input.how {
        return Ok(generation.into_content(broadcast::send(sender, effect).await?));
    }
    let mut list = match models::merge_lists(sender).await? {
        Some(merged) => generation.into_content(merged),
        None => forward::serve_prompt(request, input, generation).await?,
    };
    if let Some(tenant) = &request.tenant {
        models::hide_others(tenant, &mut list);
    }
    Ok(list)
}
