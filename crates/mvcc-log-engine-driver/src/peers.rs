//! Turso's own readers of the log.

use std::sync::Arc;

use anyhow::Result;
use genawaiter::GeneratorState;
use genawaiter::sync::Gen;
use serde_json::json;
use turso_core::mvcc::persistent_storage::logical_log::StreamingLogicalLogReader;
use turso_core::{
    Database, EncryptionContext, IO, IOExt, MemoryIO, OpenFlags, OpenOptions, PlatformIO,
    SqliteDialect,
};
use turso_sync_engine::database_sync_operations as operations;
use turso_sync_engine::database_tape::{DatabaseReplaySessionOpts, DatabaseTape, DatabaseTapeOpts};
use turso_sync_engine::server_proto::{
    MvccLogicalLogMetadataProto, MvccLogicalLogRangeProto, PullUpdatesRespProtoBody,
};
use turso_sync_engine::types::Coro;

use crate::database::Files;

/// The context wants one, although logs have no pages.
const PAGE_SIZE: usize = 4096;

pub(crate) fn scan(log: &Files) -> Result<()> {
    let io: Arc<dyn IO> = Arc::new(PlatformIO::new()?);
    let mut context = None;
    if let (Some(key), Some(cipher)) = (log.key()?, log.cipher.as_deref()) {
        context = Some(EncryptionContext::new(cipher.try_into()?, &key, PAGE_SIZE)?);
    }
    let mut reader = StreamingLogicalLogReader::new(
        io.open_file(&log.path, OpenFlags::ReadOnly, false)?,
        context,
    );
    reader.read_header(&io)?;
    let frames =
        std::iter::from_fn(|| io.block(|| reader.next_portable_change_frame()).transpose());
    let count = { frames }.try_fold(0u64, |count, frame| frame.map(|_| count + 1))?;
    println!("{}", json!({ "frames": count }));
    Ok(())
}

/// Hands the log to the sync engine as the body of one pull. With a target, its ops are replayed in one transaction.
pub(crate) fn sync(log: &str, target: Option<&str>) -> Result<()> {
    let body = std::fs::read(log)?;
    let everything = MvccLogicalLogRangeProto {
        generation: 1,
        starts_with_header: true,
        end_offset: body.len() as u64,
        ..Default::default()
    };
    let metadata = MvccLogicalLogMetadataProto {
        format: "lml3".to_owned(),
        ranges: vec![everything],
        ..Default::default()
    };
    let response = PullUpdatesRespProtoBody { mvcc_log: Some(metadata), ..Default::default() };
    let io: Arc<dyn IO> = Arc::new(PlatformIO::new()?);
    let tape = target.map(|path| open_tape(&io, path)).transpose()?;
    let ops_file = MemoryIO::new().open_file("ops", OpenFlags::Create, false)?;

    let mut work = Gen::new(|yielder| async move {
        let coroutine = Coro::<()>::from(yielder);
        let totals = operations::decode_raw_mvcc_logical_log_to_file(
            &coroutine, &ops_file, &body, &response,
        )
        .await?;
        let Some(tape) = tape else { return Ok::<_, anyhow::Error>(totals) };
        let mut replay = tape
            .start_replay_session(
                &coroutine,
                DatabaseReplaySessionOpts { use_implicit_rowid: true },
            )
            .await?;
        operations::apply_logical_transactions_file_without_commit_excluding_client_txns_with_table_map_and_stats(
            &coroutine,
            &mut replay,
            &ops_file,
            "engine-driver",
            &mut Default::default(),
        )
        .await?;
        replay.conn().execute("COMMIT")?;
        Ok(totals)
    });
    loop {
        if let GeneratorState::Complete(totals) = work.resume_with(Ok(())) {
            let (transactions, ops) = totals?;
            println!("{}", json!({ "transactions": transactions, "ops": ops }));
            return Ok(());
        }
        io.step()?;
    }
}

/// Without change capture, which a replica does not need.
fn open_tape(io: &Arc<dyn IO>, path: &str) -> Result<DatabaseTape> {
    let database = Database::open(io.clone(), path, OpenOptions::new(Arc::new(SqliteDialect)))?;
    let options = DatabaseTapeOpts {
        cdc_mode: Some("off".to_owned()),
        cdc_table: None,
        disable_auto_checkpoint: false,
    };
    Ok(DatabaseTape::new_with_opts(database, options))
}
