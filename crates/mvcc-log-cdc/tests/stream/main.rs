//! The stream on files that the real engine wrote, and on logs from our writer where size or damage is the point.

mod contents;
mod encoding;
mod following;
mod limits;
mod naming;
mod positions;
mod reading;
