//! Archives that are written from a simulated engine's files, so that no engine has to be built.

mod damage;
mod formats;
mod restoring;
mod site;
mod upkeep;
