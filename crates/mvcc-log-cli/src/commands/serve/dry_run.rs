//! Says what would be served. No backup or target is opened.

use std::path::Path;

use anyhow::Result;
use mvcc_log_cdc::{CdcError, ChangeStream, HiddenColumn, Source, Start, Step, StreamOptions};
use mvcc_log_service::{DatabasePlan, TargetPlan};

use super::discovery::Checked;
use crate::exit::Exit;
use crate::text::count;
use crate::{advice, output};

pub(super) fn print(checked: &Checked) -> Result<Exit> {
    output::print_lines(checked.plans.iter().flat_map(|plan| describe(&plan.run)))?;
    for (path, reason) in &checked.left_out {
        output::warn(format!("{} is not served: {reason}", path.display()));
    }
    let targets = checked.plans.iter().map(|plan| plan.run.targets.len() as u64).sum();
    let databases = count(checked.plans.len() as u64, "database");
    output::note(format!("would serve {databases} and {}", count(targets, "target")));
    Ok(Exit::Done)
}

fn describe(plan: &DatabasePlan) -> Vec<String> {
    let absence = if plan.database.exists() { "" } else { " (missing)" };
    let mut lines =
        vec![format!("{}{absence}", plan.database.display()), format!("  backup {}", plan.archive)];
    for TargetPlan { address, options, .. } in &plan.targets {
        lines.push(format!("  target {address}"));
        if options.stream.columns.is_empty() && options.stream.filter.excluded().next().is_none() {
            continue;
        }
        match hidden_columns(&plan.database, &options.stream) {
            Ok(names) if names.is_empty() => lines.push("    hides no column".into()),
            Ok(names) => lines.extend(names.iter().map(|name| format!("    hides {name}"))),
            Err(error) => {
                output::warn(format!("{address}: {}", advice::cause(error)));
                lines.push("    its hidden columns cannot be listed".into());
            }
        }
    }
    lines
}

/// The columns that a new target would not get as they are, each as `TABLE.COLUMN`.
fn hidden_columns(database: &Path, options: &StreamOptions) -> Result<Vec<String>, CdcError> {
    let mut options = options.clone().starting(Start::LatestSnapshot);
    options.snapshot_in_place = true;
    let mut stream = ChangeStream::open(&Source::open(database)?, options.clone())?;
    let mut latest = None;
    while let Some(step) = stream.next_step()? {
        if let Step::Transaction(transaction) = step {
            latest = transaction.hidden_columns().or(latest);
        }
    }
    let present = latest.into_iter().flat_map(|hidden| hidden.names).filter(|name| name.is_present);
    let is_list = |pattern: &str| {
        options.columns.to_hidden_columns().include.iter().any(|list| list == pattern)
    };
    let present = present.filter(|name| !name.column.is_empty() || !is_list(&name.pattern));
    let spelled = |name: HiddenColumn| {
        format!("{}.{}", name.table, if name.column.is_empty() { "*" } else { &name.column })
    };
    let mut names: Vec<_> = present.map(spelled).collect();
    names.sort();
    names.dedup();
    Ok(names)
}
