//! Tests of the public interface, in one binary.

mod archives;
mod denials;
mod kes_examples;
mod properties;
mod rules;
mod signatures;
mod support;
mod trust;
