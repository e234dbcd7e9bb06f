//! Keeps the target's record of its database up to date, and checks each snapshot against it.

use mvcc_log_cdc::{ChangeStream, Position, Transaction};

use super::{Replica, TargetRef};
use crate::identity::{Identity, Outline, another_database, check_file, is_set_back_since};
use crate::{Event, ReplicateError};

impl<T: TargetRef, R: FnMut(Event)> Replica<T, R> {
    /// Refuses another file in the place of the target's database.
    pub(super) fn recognize_file(&mut self) -> Result<(), ReplicateError> {
        let (origin, position) = (&self.context.origin, self.summary.position);
        let file = check_file(&self.source, origin, position, &self.options.stream, &self.target)?;
        self.remember(Identity { file, ..origin.identity.clone() });
        Ok(())
    }

    /// Refuses a snapshot that the target's database cannot have turned into. `is_watched` says that a follower has had
    /// the database file in view since the target's position. `restarted_at` is where the stream was when it was
    /// asked for the snapshot.
    pub(super) fn recognize_snapshot(
        &mut self,
        snapshot: &Transaction<'_>,
        is_watched: bool,
        restarted_at: Option<Position>,
    ) -> Result<(), ReplicateError> {
        self.recognize_file()?;
        self.schema_version = snapshot.schema_version().unwrap_or_default();
        let found = Outline::new(self.schema_version, snapshot.all_tables());
        if let Some(at) = restarted_at {
            if snapshot.commit_ts() < at.commit_ts() {
                let sign = "it was rewound while it was read";
                return Err(another_database(&self.source, sign, &self.target));
            }
            self.remember_outline(found);
            return Ok(());
        }
        // A run with an end may go back before the target, and a new timeline may never have had its tables.
        let is_later = match self.summary.position {
            Some(at) => {
                snapshot.commit_ts() >= at.commit_ts() && !is_set_back_since(&self.source, &at)?
            }
            None => false,
        };
        let sign = match self.context.origin.identity.outline.as_ref().filter(|_| is_later) {
            Some(held) if !held.can_become(&found) => {
                "its schema has had too few changes to have come from the target's"
            }
            Some(held) if !is_watched && !held.shares_a_table_with(&found) => {
                "it has none of the tables that the target's had"
            }
            _ => {
                self.remember_outline(found);
                return Ok(());
            }
        };
        Err(another_database(&self.source, sign, &self.target))
    }

    /// Notes the tables as of the stream's position. That takes a look at each, so it waits until the run has caught up.
    pub(super) fn refresh_outline(&mut self, stream: &mut ChangeStream) {
        let outline = self.context.origin.identity.outline.as_ref();
        let is_stale = outline.is_none_or(|outline| outline.version != self.schema_version);
        // A log by itself may not know all tables, and a stream that was stopped may not have reached the target.
        if is_stale && self.source.has_snapshot() && !self.is_stopped() {
            self.remember_outline(Outline::new(self.schema_version, stream.all_tables()));
        }
    }

    fn remember_outline(&mut self, outline: Outline) {
        let file = self.context.origin.identity.file;
        self.remember(Identity { file, outline: Some(outline.sampled()) });
    }

    fn remember(&mut self, identity: Identity) {
        if self.profile.keeps_origin && identity != self.context.origin.identity {
            (self.context.origin.identity, self.is_origin_stored) = (identity, false);
        }
    }
}
