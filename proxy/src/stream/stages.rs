//! Puts the stages that a prompt's answer needs one after another.

use std::rc::Rc;

use hyper::Response;

use super::{Content, Served};
use crate::{
    error::Error,
    generation::{Answer, Generation, Record},
    request::{Input, Request},
};

/// One step in the work on a prompt's answer. It is made before the first attempt.
pub(crate) trait Stage {
    /// Called once, when the attempts have ended or the client has left.
    fn note(&mut self, _record: &Record) {}

    fn apply(self: Box<Self>, answer: Response<Content>) -> Response<Content>;

    /// Called instead of `apply`. If the client has left, neither is.
    fn fail(self: Box<Self>, _error: &Error) {}
}

/// In the order of the features that they come from.
pub(crate) struct Stages(Vec<Box<dyn Stage>>);

impl Stages {
    pub fn new(request: &Rc<Request>, input: &Rc<Input>) -> Self {
        let features = request.context.features.iter();
        let stages = features.filter_map(|feature| feature.stage(request, input));
        Self(stages.collect())
    }

    pub fn note(&mut self, record: &Record) {
        self.0.iter_mut().for_each(|stage| stage.note(record));
    }

    pub fn apply(self, answer: Result<Answer, Error>, generation: Box<Generation>) -> Served {
        let stages = self.0.into_iter();
        match answer {
            Ok(answer) => {
                let answer = generation.into_content(answer);
                Ok(stages.fold(answer, |answer, stage| stage.apply(answer)))
            }
            Err(error) => {
                stages.for_each(|stage| stage.fail(&error));
                Err(error)
            }
        }
    }
}
