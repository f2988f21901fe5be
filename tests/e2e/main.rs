//! End-to-end tests: the real binary against real tokens, stores and clients.
