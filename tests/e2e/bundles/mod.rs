//! Policy bundles: building, reviewing, and their life on a node.

mod build;
mod review;
mod sources;
