//! What each of the driver's and the server's errors means, and what helps.

use std::error::Error as _;

use super::layout::PREFIX;
use crate::error::Fault;
use crate::net::with_causes;
use crate::{ErrorKind, Remedy};

fn io_cause(error: &tokio_postgres::Error) -> Option<&std::io::Error> {
    error.source()?.downcast_ref()
}

pub(super) fn is_tls_failure(error: &tokio_postgres::Error) -> bool {
    io_cause(error)
        .and_then(|cause| cause.get_ref())
        .is_some_and(|cause| cause.is::<rustls::Error>())
}

impl From<tokio_postgres::Error> for Fault {
    fn from(error: tokio_postgres::Error) -> Self {
        let Some(reported) = error.as_db_error() else {
            let cause = with_causes(&error);
            let is_lost =
                error.is_closed() || (io_cause(&error).is_some() && !is_tls_failure(&error));
            let fault = if is_lost { Self::unavailable(cause) } else { Self::failed(cause) };
            return fault.caused_by(error);
        };
        // An error's detail may quote a row. So the error is not kept as the source, and its detail is left out unless
        // it is known to name objects only.
        let (code, cause) = (reported.code().code(), reported.message());
        let is_about_our_object =
            reported.constraint().is_some_and(|name| name.starts_with(PREFIX));
        let is_in_index =
            reported.constraint().is_some() || reported.file() == Some("indextuple.c");
        let is_in_function = reported.where_().is_some_and(|place| place.contains(" function "));
        let unavailable =
            |step: &'static str| Self::new(ErrorKind::Unavailable, cause).advise(step);
        let (refused, failed) = (Self::refused(cause), Self::failed(cause));
        match (code.get(..2).unwrap_or_default(), code) {
            ("08" | "57", _) | (_, "25P03" | "25P04") => Self::unavailable(cause),
            ("53" | "58", _) => unavailable("check the server's disk, memory and limits, and run again"),
            ("40", _) | (_, "55P03") => unavailable("end the session that holds the lock, and run again"),
            (_, "25006") => unavailable("give the primary server"),
            ("28", _) => refused.advise("check the user, the password and the server's pg_hba.conf"),
            ("3D", _) => refused.advise("create it, or give another"),
            (_, "42939") => refused.advise(Remedy::OtherSchema),
            (_, "42501") => refused.advise(Remedy::GrantOrOtherSchema),
            (_, "42P07" | "42710") => failed.advise(Remedy::RenameOrExclude),
            (_, "42701") => failed.advise("rename your own column of that name, and run again"),
            ("54", _) if is_in_index => failed.advise(
                "an index in PostgreSQL cannot hold so long a value, so drop the one on that column, and run again",
            ),
            ("54", _) => failed.advise(Remedy::Exclude),
            ("2B", _) => {
                let detail = reported.detail().unwrap_or_default().replace('\n', ", ");
                Self::failed(format_args!("{cause} ({detail})")).advise("drop those, and run again")
            }
            // A table or column of the replica's was dropped or retyped, or a row was added to it.
            (_, "42P01" | "42703" | "22P02") if !is_in_function => failed.advise(Remedy::Resync),
            ("23", _) if is_about_our_object => failed.advise(Remedy::Resync),
            ("23", _) => failed.advise(
                "the source's rows break that constraint, so change or drop it, and run again",
            ),
            _ => failed.advise(
                "check the table's triggers and constraints and the server's log, and run again",
            ),
        }
    }
}
