//! The ledger as its users see it.

mod answers;
mod check;
mod corruption;
mod interruption;
mod migration;
mod neighbours;
mod store;
