//! The fleet's record that KES still serves the same keys, so the two must not drift apart.

use jiff::Timestamp;
use kesbox_keystore::{KeyError, Keystore};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

const DOCUMENT: &str = "kes-move";
const FORMAT: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Record {
    format: u32,
    /// When the move began, if it has not ended.
    since: Option<Timestamp>,
}

/// What a node last read, and at which generation of the store's documents.
#[derive(Default)]
pub(crate) struct KesMove(Mutex<Option<(u64, bool)>>);

impl KesMove {
    pub(crate) async fn is_under_way_at(
        &self,
        keystore: &Keystore,
        generation: u64,
    ) -> Result<bool, KeyError> {
        if let Some((_, known)) = self.0.lock().filter(|(read_at, _)| *read_at == generation) {
            return Ok(known);
        }
        let is_under_way = is_under_way(keystore).await?;
        *self.0.lock() = Some((generation, is_under_way));
        Ok(is_under_way)
    }

    pub(crate) fn was_under_way(&self) -> bool {
        self.0.lock().is_some_and(|(_, was_under_way)| was_under_way)
    }

    /// Keeps [`Self::was_under_way`] current. A store that cannot be read is reported elsewhere.
    pub(crate) async fn follow(&self, keystore: &Keystore) {
        let mut confirmations = keystore.document_changes();
        loop {
            let generation = confirmations.borrow_and_update().generation;
            let _ = self.is_under_way_at(keystore, generation).await;
            if confirmations.changed().await.is_err() {
                return;
            }
        }
    }
}

pub async fn is_under_way(keystore: &Keystore) -> Result<bool, KeyError> {
    let Some(document) = keystore.document(DOCUMENT).await? else { return Ok(false) };
    match serde_json::from_slice(&document.value) {
        Ok(Record { format: FORMAT, since }) => Ok(since.is_some()),
        _ => Err(KeyError::Damaged("the record of the move from KES cannot be read".into())),
    }
}

pub async fn set_under_way(keystore: &Keystore, is_under_way: bool) -> Result<(), KeyError> {
    let revision = keystore.document(DOCUMENT).await?.map(|document| document.revision);
    let record = Record { format: FORMAT, since: is_under_way.then(Timestamp::now) };
    let value = serde_json::to_vec(&record).expect("it has only a number and a time");
    keystore.put_document(DOCUMENT, revision, &value).await.map(drop)
}
