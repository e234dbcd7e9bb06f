//! Finds the targets that hold stored forms where they should have values.

use mvcc_log_cdc::{ChangeStream, Column, CustomType, Position, SourceKind, Start};

use super::{Replica, TargetRef};
use crate::{Event, ReplicateError};

impl<T: TargetRef, R: FnMut(Event)> Replica<T, R> {
    /// Whether a target at `position` needs a snapshot. If the source cannot tell, a later run asks again.
    pub(super) fn must_mend(&mut self, position: Position) -> Result<bool, ReplicateError> {
        let origin = &self.context.origin;
        let lacks_built_in = !origin.is_decoded;
        let lacks_user_types = !origin.knows_user_types && !self.may_lack_definitions();
        if !(lacks_built_in || lacks_user_types)
            || !self.profile.keeps_origin
            || self.source.kind() == SourceKind::Pipe
        {
            return Ok(false);
        }
        let mut options = self.options.stream.plainly(Start::After(position));
        (options.until, options.stop) = (Some(position), Default::default());
        let is_suspect = |column: &Column| match column.custom_type() {
            Some(CustomType::UserDefined) if lacks_user_types => true,
            // In a SQLite table, any custom type could cost the table its STRICT, and with that change values.
            custom => {
                lacks_built_in
                    && (column.has_stored_form()
                        || (custom.is_some() && !self.profile.holds_events))
            }
        };
        let found = ChangeStream::open(&self.source, options).and_then(|mut stream| {
            while stream.next_step()?.is_some() {}
            let mut columns = stream.tables().flat_map(|table| table.columns().unwrap_or_default());
            Ok(columns.any(is_suspect))
        });
        let has_snapshot = self.source.has_snapshot();
        self.context.origin.is_decoded = true;
        self.context.origin.knows_user_types |= has_snapshot;
        match found {
            Ok(found) => {
                Ok(found || (lacks_built_in && self.profile.needs_mending && has_snapshot))
            }
            // The run meets the same gap, and takes a snapshot for it.
            Err(error) if error.kind() == mvcc_log_cdc::ErrorKind::Gap => Ok(false),
            Err(error) => Err(error.into()),
        }
    }

    /// Whether this run may pass on stored forms that a run with the database file would decode.
    pub(super) fn may_lack_definitions(&self) -> bool {
        self.options.stream.as_stored && !self.source.has_snapshot()
    }
}
