//! The stream on files that the real engine wrote, and on logs from our writer where size or damage is the point.

mod contents;
mod damage;
mod encoding;
mod following;
mod library;
mod limits;
mod lines;
mod naming;
mod passive;
mod positions;
mod reading;
mod snapshots;
