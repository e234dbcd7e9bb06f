//! A target of your own, tested with transactions that are built in memory.
//!
//! `cargo run -p mvcc-log-replicate --example custom_target`

use std::collections::BTreeMap;
use std::error::Error;
use std::fmt;

use mvcc_log_cdc::{Position, RowAction, Transaction, Value};
use mvcc_log_replicate::{
    Context, ErrorKind, LogBuilder, ReplicateError, ReplicateOptions, Target, TargetState,
    replicate,
};

/// The price of each product, by rowid. A real target would store `prices` and `state` in one atomic write, and
/// check the epoch there to fence other replicators.
#[derive(Default)]
struct PriceList {
    prices: BTreeMap<i64, i64>,
    state: Option<TargetState>,
    /// The prices as the open batch has them.
    draft: Option<BTreeMap<i64, i64>>,
}

impl fmt::Display for PriceList {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the price list")
    }
}

impl Target for PriceList {
    fn state(&mut self) -> Result<Option<TargetState>, ReplicateError> {
        Ok(self.state.clone())
    }

    fn apply(&mut self, transaction: &Transaction<'_>, _: &Context) -> Result<(), ReplicateError> {
        let mut draft = self.draft.take().unwrap_or_else(|| self.prices.clone());
        if transaction.is_snapshot() {
            draft.clear();
        }
        transaction.for_each_row(|row| {
            let rowid = row.rowid().0;
            match (row.table().name(), row.action(), row.values().and_then(Iterator::last)) {
                ("products", RowAction::Delete, _) => draft.remove(&rowid),
                ("products", _, Some(Value::Integer(cents))) => draft.insert(rowid, cents),
                ("products", ..) => {
                    let cause = format!("product {rowid} has no price");
                    return Err(ReplicateError::new(ErrorKind::Failed, &self, cause));
                }
                _ => None,
            };
            Ok(())
        })?;
        self.draft = Some(draft);
        Ok(())
    }

    fn commit(&mut self, position: &Position, context: &Context) -> Result<(), ReplicateError> {
        if let Some(draft) = self.draft.take() {
            self.prices = draft;
        }
        self.state = Some(TargetState::new(*position, context.selection.clone(), 1));
        Ok(())
    }

    fn rollback(&mut self) {
        self.draft = None;
    }

    fn record_error(&mut self, message: Option<&str>) {
        if let Some(state) = &mut self.state {
            state.last_error = message.map(Into::into);
        }
    }
}

fn main() -> Result<(), Box<dyn Error>> {
    let (mut log, mut list) = (LogBuilder::new(), PriceList::default());
    let options = ReplicateOptions::new();
    let product = |cents| [Value::Null, Value::Integer(cents)];

    log.create_table("CREATE TABLE products(id INTEGER PRIMARY KEY, cents INTEGER)")?;
    log.insert("products", 1, &product(250))?.insert("products", 2, &product(990))?.commit();
    replicate(&log.source(), &mut list, &options, drop)?;
    assert_eq!(list.prices, [(1, 250), (2, 990)].into());

    // The next run goes on from the stored position.
    log.update("products", 1, &product(300))?.delete("products", 2)?.commit();
    assert_eq!(replicate(&log.source(), &mut list, &options, drop)?.transactions, 1);
    assert_eq!(list.prices, [(1, 300)].into());

    // Nothing stays of a transaction that fails halfway.
    log.insert("products", 3, &product(100))?.insert("products", 4, &[Value::Null; 2])?.commit();
    let error = replicate(&log.source(), &mut list, &options, drop).unwrap_err();
    assert_eq!(error.cause(), "product 4 has no price");
    assert_eq!(list.prices, [(1, 300)].into());

    println!("{list} holds {:?}", list.prices);
    Ok(())
}

#[test]
fn the_price_list_follows_its_source() -> Result<(), Box<dyn Error>> {
    main()
}
