use std::ops::ControlFlow;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use anyhow::{Context, Result, bail};
use clap::{Args, Subcommand};
use mvcc_log_ledger::{CheckReport, CorruptRow, MigrateOptions, check, migrate};

use crate::exit::Exit;
use crate::progress::Bar;
use crate::text::count;
use crate::{output, signals};

/// Migrate or check an idempotency ledger in a SQLite file.
#[derive(Subcommand)]
pub(crate) enum Ledger {
    /// Move a wide ledger's rows to the narrow shape, beside other writers.
    #[command(after_help = "Example:\n  mvcc-log ledger migrate store.db")]
    Migrate(LedgerArgs),
    /// Validate and measure a ledger of either shape, without writing.
    #[command(after_help = "Example:\n  mvcc-log ledger check store.db --table payments_ledger")]
    Check(LedgerArgs),
}

#[derive(Args)]
pub(crate) struct LedgerArgs {
    /// The SQLite file.
    file: PathBuf,
    /// The ledger's table, if the file has several.
    #[arg(long, value_name = "NAME")]
    table: Option<String>,
    /// Print one JSON object.
    #[arg(long)]
    json: bool,
}

impl Ledger {
    pub(crate) fn run(self) -> Result<Exit> {
        match self {
            Self::Migrate(args) => args.migrate(),
            Self::Check(args) => args.check(),
        }
    }
}

impl LedgerArgs {
    fn migrate(&self) -> Result<Exit> {
        let stop = Arc::<AtomicBool>::default();
        signals::stop_gently(&stop)?;
        let counts = Arc::<[AtomicU64; 2]>::default();
        let shown = counts.clone();
        let bar = Bar::start("{human_pos}/{human_len} rows", move || {
            (shown[0].load(Ordering::Relaxed), shown[1].load(Ordering::Relaxed))
        });
        let report =
            migrate(&self.file, self.table.as_deref(), &MigrateOptions::default(), |progress| {
                counts[0].store(progress.done, Ordering::Relaxed);
                counts[1].store(progress.total, Ordering::Relaxed);
                if stop.load(Ordering::Relaxed) {
                    ControlFlow::Break(())
                } else {
                    ControlFlow::Continue(())
                }
            });
        drop(bar);
        let report = report.with_context(|| self.file.display().to_string())?;
        for sql in &report.retired {
            output::warn(format!("this does not carry over to the narrow table: {sql}"));
        }
        let line = format!("{}: moved {}", report.table, count(report.moved, "row"));
        let printed = output::print_report(self.json, serde_json::to_value(&report)?, [line]);
        self.name_corrupt(&report.corrupt)?;
        if !report.finished {
            bail!("{}: stopped before the end; run again to go on", self.file.display());
        }
        // Last, since a closed pipe counts as success.
        printed?;
        Ok(Exit::Done)
    }

    fn check(&self) -> Result<Exit> {
        let report = check(&self.file, self.table.as_deref())
            .with_context(|| self.file.display().to_string())?;
        let printed =
            output::print_report(self.json, serde_json::to_value(&report)?, as_text(&report));
        self.name_corrupt(&report.corrupt)?;
        printed?;
        Ok(Exit::Done)
    }

    fn name_corrupt(&self, rows: &[CorruptRow]) -> Result<()> {
        if rows.is_empty() {
            return Ok(());
        }
        rows.iter().for_each(output::warn);
        let rows = count(rows.len() as u64, "corrupt row");
        let file = self.file.display();
        let message = format!("{file}: {rows}, left as found; repair from a backup, and run again");
        Err(Exit::Corrupt.because(message))
    }
}

fn as_text(report: &CheckReport) -> Vec<String> {
    let (wide, narrow) = (report.wide_rows, report.narrow_rows);
    let facts = [
        ("table", report.table.clone()),
        ("shape", format!("{:?}", report.shape).to_lowercase()),
        ("rows", format!("{} ({wide} wide, {narrow} narrow)", wide + narrow)),
        ("ledger bytes", report.ledger_bytes.to_string()),
        ("overflow pages", report.overflow_pages.to_string()),
        ("file bytes", report.file_bytes.to_string()),
        ("free bytes", report.free_bytes.to_string()),
    ];
    let advice = report.reclaim.iter().map(|step| ("to reclaim", step.clone()));
    facts.into_iter().chain(advice).map(|(label, fact)| format!("{label:<15} {fact}")).collect()
}
