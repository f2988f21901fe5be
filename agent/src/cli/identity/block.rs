//! `kesbox identity block`.

use anyhow::Result;
use kesbox_policy::{Identity, Operation};

use crate::cli::output::{Format, Inert, print_json, print_line};
use crate::client::{ConnectionArgs, route};
use crate::wire;

#[derive(clap::Args)]
pub struct Block {
    /// The identity; `kesbox identity of CERTIFICATE` prints it
    identity: Identity,

    #[command(flatten)]
    format: Format,

    #[command(flatten)]
    connection: ConnectionArgs,
}

impl Block {
    pub fn run(self) -> Result<()> {
        let path = route(Operation::IdentityBlock, &self.identity.to_string());
        let block: wire::Block = self.connection.connect()?.post_bytes(&path, Vec::new())?;
        if self.format.json {
            return print_json(&block);
        }
        let (identity, id) = (block.identity, Inert(block.block));
        print_line(format_args!(
            "{identity} is blocked on every node of the fleet.\n\
             Only a signed bundle lifts the block, with this in its manifest:\n\n\
             unblock:\n  - identity: \"{identity}\"\n    block: \"{id}\""
        ))
    }
}
