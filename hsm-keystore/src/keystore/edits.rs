//! The latest edit of each subject, for as many subjects as a store has.

use super::error::{KeyError, Result};
use super::format::{Edit, Subject};
use crate::store::Scratch;

/// These paths, and the JSON at them, are also those of the seen log.
pub const EDITS: &str = "edit/";
pub const KEY: &str = "edit/key/";
pub const DOCUMENT: &str = "edit/document/";
const CUSTODIANS: &str = "edit/custodians";

pub struct Edits(pub Scratch);

impl Edits {
    pub fn new() -> Result<Self> {
        Ok(Self(Scratch::new()?))
    }

    pub fn get(&self, subject: &Subject) -> Result<Option<Edit>> {
        self.0.get(&path_of(subject))?.map(|edit| parse(&edit)).transpose()
    }

    pub fn put(&self, subject: &Subject, edit: &Edit) -> Result<()> {
        let json = serde_json::to_vec(edit).expect("stored types always serialise");
        Ok(self.0.put(&path_of(subject), &json)?)
    }

    pub fn iter(&self) -> impl Iterator<Item = Result<(Subject, Edit)>> + use<> {
        self.0.under(EDITS).map(|entry| {
            let (path, edit) = entry?;
            let key = path.strip_prefix(KEY).map(|name| Subject::Key(name.into()));
            let document = path.strip_prefix(DOCUMENT).map(|name| Subject::Document(name.into()));
            let custodians = (path == CUSTODIANS).then_some(Subject::Custodians);
            Ok((key.or(document).or(custodians).ok_or_else(unreadable)?, parse(&edit)?))
        })
    }
}

pub fn path_of(subject: &Subject) -> String {
    match subject {
        Subject::Key(name) => format!("{KEY}{name}"),
        Subject::Document(name) => format!("{DOCUMENT}{name}"),
        Subject::Custodians => CUSTODIANS.into(),
    }
}

fn parse(json: &[u8]) -> Result<Edit> {
    serde_json::from_slice(json).map_err(|_| unreadable())
}

fn unreadable() -> KeyError {
    KeyError::Damaged("a list of edits cannot be read".into())
}
