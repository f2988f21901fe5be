//! A request's items, one or many, and the reply that answers them in order.

use std::borrow::Cow;

use axum::response::Response;
use http::StatusCode;
use kesbox_node::gate::Items;
use smallvec::SmallVec;

use super::fields::{self, Fields};
use super::items::Item;
use super::reply::{Error, Reply, Result};

/// What a batch's items must each give for themselves. Vault would ignore them beside one.
const OF_ITEMS: [&str; 5] = ["plaintext", "ciphertext", "input", "context", "associated_data"];

pub struct Request<'a> {
    /// Those that could be read.
    pub items: SmallVec<[Item; 1]>,
    /// `None` unless it is a batch.
    entries: Option<Vec<Entry<'a>>>,
    /// A batch's status when some of its items fail, and when all do.
    on_failure: [StatusCode; 2],
    warning: Option<String>,
}

/// The status that a caller wants for a batch that failed in part. The audit log must not get it,
/// or the caller could pass off the use of a key as a refusal.
#[derive(Clone)]
pub struct ChosenStatus(pub StatusCode);

/// An item's reference, and why the item could not be read.
type Entry<'a> = (Cow<'a, str>, Option<Cow<'static, str>>);

/// Takes the outcome of each of a request's `items` in turn.
pub struct Answers<'a> {
    request: &'a Request<'a>,
    reply: Reply,
    /// How many entries have been written, how many of those were items, and how many failed.
    written: usize,
    answered: usize,
    failures: usize,
    last_failure: Option<Cow<'static, str>>,
}

impl<'a> Request<'a> {
    pub fn read(
        mut fields: Fields<'a>,
        read: fn(&mut Fields) -> fields::Result<Item>,
    ) -> Result<Self> {
        let partial = match fields.number("partial_failure_response_code")? {
            0 => Some(StatusCode::BAD_REQUEST),
            // These forbid a body, and the results are in the body.
            204 | 205 | 300..400 => None,
            code => u16::try_from(code)
                .ok()
                .filter(|code| (200..600).contains(code))
                .and_then(|code| StatusCode::from_u16(code).ok()),
        };
        let partial = partial.ok_or("partial_failure_response_code cannot carry the results")?;
        let on_failure = [partial, StatusCode::BAD_REQUEST];
        let Some(batch) = fields.batch()? else {
            let items = [read(&mut fields)?].into();
            return Ok(Self { items, entries: None, on_failure, warning: fields.warning() });
        };
        for name in OF_ITEMS {
            if fields.text(name)?.is_some_and(|text| !text.is_empty()) {
                return Err(Cow::from(format!("give {name} in each item of batch_input")).into());
            }
        }
        let key_version = Item::to_generate(&mut fields)?.key_version;
        let (mut items, mut entries) =
            (SmallVec::with_capacity(batch.len()), Vec::with_capacity(batch.len()));
        for mut fields in batch {
            let reference = fields.text("reference")?.unwrap_or_default();
            let item = read(&mut fields).map(|item| match item.key_version {
                0 => items.push(Item { key_version, ..item }),
                _ => items.push(item),
            });
            entries.push((reference, item.err()));
        }
        Ok(Self { items, entries: Some(entries), on_failure, warning: fields.warning() })
    }

    /// Vault answers a batch of rewraps or HMACs with 200, however many of them fail.
    pub fn always_ok(self) -> Self {
        Self { on_failure: [StatusCode::OK; 2], ..self }
    }

    pub fn is_batch(&self) -> bool {
        self.entries.is_some()
    }

    pub fn pairs(&self) -> impl Items<'_> {
        self.items.iter().map(|item| (&*item.bytes, &*item.context))
    }

    pub fn answers(&self) -> Answers<'_> {
        let room = self.items.iter().map(|item| item.bytes.len() / 3 * 4 + 160).sum();
        let mut reply = Reply::begin(room);
        if self.is_batch() {
            reply.raw(r#"{"batch_results":["#);
        }
        Answers { request: self, reply, written: 0, answered: 0, failures: 0, last_failure: None }
    }
}

impl Answers<'_> {
    /// `answer` writes the next item's fields, or fails having written nothing.
    pub fn push(&mut self, answer: impl FnOnce(&Item, &mut Reply) -> fields::Result<()>) {
        self.skip_unreadable();
        let item = &self.request.items[self.answered];
        self.answered += 1;
        self.write(|reply| answer(item, reply));
    }

    pub fn finish(mut self) -> Result<Response> {
        self.skip_unreadable();
        let Self { request, mut reply, written, failures, .. } = self;
        if request.is_batch() {
            reply.raw("]}");
        } else if let Some(failure) = self.last_failure {
            return Err(Error::from(failure));
        }
        let [some_failed, all_failed] = request.on_failure;
        let status = if failures > 0 && failures == written { all_failed } else { StatusCode::OK };
        let mut response = reply.finish(status, request.warning.clone());
        if (1..written).contains(&failures) {
            response.extensions_mut().insert(ChosenStatus(some_failed));
        }
        Ok(response)
    }

    fn skip_unreadable(&mut self) {
        let entries = self.request.entries.as_deref().unwrap_or_default();
        while let Some((_, Some(why))) = entries.get(self.written) {
            self.write(|_| Err(why.clone()));
        }
    }

    fn write(&mut self, answer: impl FnOnce(&mut Reply) -> fields::Result<()>) {
        if let Err(why) = answer(self.reply.raw(if self.written == 0 { "{" } else { ",{" })) {
            self.reply.raw(r#""error":"#).value(&why);
            (self.failures, self.last_failure) = (self.failures + 1, Some(why));
        }
        if let Some(entries) = &self.request.entries {
            self.reply.raw(r#","reference":"#).value(&entries[self.written].0);
        }
        self.reply.raw("}");
        self.written += 1;
    }
}
