//! What every part of the program needs: files, escaping and the console.

pub mod console;
pub mod files;
pub mod inert;
pub mod scheduling;
pub mod time;
