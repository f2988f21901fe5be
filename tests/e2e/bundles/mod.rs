//! Policy bundles: building, reviewing, and their life on a node.

mod blocking;
mod build;
mod intake;
mod issued;
mod keys;
mod lease;
mod loading;
mod refusals;
mod review;
mod risks;
mod site;
mod sources;
mod trust_reload;
