//! Compares a replica with its source, at the replica's position.

use mvcc_log_cdc::{Notice, Position, SchemaObject, Source, StreamOptions};

use crate::compare::Expected;
use crate::error::Fault;
use crate::{
    Address, Difference, ErrorKind, Lag, Remedy, ReplicateError, Selection, check_separate,
    check_source, lag,
};

/// What [`diff`] found.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct DiffReport {
    /// The replica's position, at which the two were compared.
    pub position: Position,
    /// How far that is behind the source. Being behind is no difference.
    pub lag: Lag,
    /// Empty if the replica is what the source was at that position.
    pub differences: Vec<Difference>,
    /// What was compared as it is stored, and so may not be what SELECT returns on either side.
    pub notices: Vec<Notice>,
}

/// Compares the replica with what the source held at the replica's position. Neither is written.
///
/// A filter in `options` narrows the replica's own. If a checkpoint has removed the position, there is
/// nothing to compare with, and the error is a gap.
pub fn diff(
    source: &Source,
    address: &Address,
    options: &StreamOptions,
) -> Result<DiffReport, ReplicateError> {
    check_separate(source, &*address.target())?;
    compare(source, address, options.clone()).map_err(|fault| fault.about(address))
}

fn compare(
    source: &Source,
    address: &Address,
    mut options: StreamOptions,
) -> Result<DiffReport, Fault> {
    let mut target = address.comparable().ok_or_else(|| {
        Fault::refused("a stream holds events, not tables to compare").advise(Remedy::MeasureLag)
    })?;
    let state = target
        .freeze()?
        .ok_or_else(|| Fault::refused("it is no replica yet").advise(Remedy::ReplicateFirst))?;
    let is_narrowed =
        Selection::of(&options.filter).layers().any(|layer| !layer.include.is_empty());
    let own_filter = state.selection.filter().map_err(Fault::refused)?;
    options.filter = options.filter.within(own_filter.clone());
    let columns = options.columns.resuming(&state.selection.columns).ok_or_else(|| {
        Fault::refused(format_args!("it was built with a filter {}", state.selection))
            .advise(Remedy::SameColumns)
    })?;
    options.columns =
        columns.remembering(&state.selection.columns, Some(state.position)).comparing(own_filter);
    let lag = lag(source, state.position, &options)?;
    if let Lag::Gap(reason) = &lag {
        let name = state.origin.as_ref().and_then(|origin| origin.name.as_deref());
        check_source(source, name, address, &state, &options)?;
        let cause = format!(
            "it is behind a checkpoint, so the source no longer shows its position ({reason})"
        );
        let kind = ErrorKind::Source(mvcc_log_cdc::ErrorKind::Gap);
        return Err(Fault::new(kind, cause).advise(Remedy::ReplicateFirst));
    }
    let expected = Expected::at(source, state.position, &options)?;
    if is_narrowed && expected.objects.is_empty() {
        let cause = "no table that it replicates matches the filter, so nothing was compared";
        return Err(Fault::refused(cause).advise(Remedy::CheckFilter));
    }
    let differences = target.compare(&expected)?;
    let notices = expected.objects.iter().flat_map(SchemaObject::notices).chain(expected.retyped);
    Ok(DiffReport { position: state.position, lag, notices: notices.collect(), differences })
}
