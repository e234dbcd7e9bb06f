//! One of the state's tables as a virtual table.

use std::borrow::Cow;
use std::cell::{OnceCell, RefCell};
use std::ffi::{CStr, CString};
use std::sync::{Arc, Mutex};

use mvcc_log_cdc::{CdcError, State};
use rusqlite::vtab::{IndexInfo, Module, VTab, VTabConfig, VTabConnection};
use rusqlite::{Connection, Error, ffi};

use crate::cursor::Cursor;
use crate::generated::Generator;
use crate::plan::Plan;
use crate::shape::Shape;
use crate::{Shared, lock};

#[repr(C)]
pub(crate) struct VirtualTable {
    base: ffi::sqlite3_vtab,
    pub(crate) shape: Arc<Shape>,
    shared: Arc<Mutex<Shared>>,
    /// SQLite hands a plan back by its place here.
    pub(crate) plans: RefCell<Vec<Plan>>,
    generator: OnceCell<Generator>,
}

/// A module of the table's name is a table in the main schema, which SQLite connects when a statement names it.
pub(crate) fn add(
    sqlite: &Connection,
    shape: Shape,
    shared: Arc<Mutex<Shared>>,
) -> rusqlite::Result<()> {
    const MODULE: Module<VirtualTable> = Module::eponymous_only_module();
    let name = shape.table.name().to_owned();
    sqlite.create_module(name.as_str(), &MODULE, Some((Arc::new(shape), shared)))
}

impl VirtualTable {
    /// Runs `read`, and keeps its error for the caller of the statement.
    pub(crate) fn with_state<T>(
        &self,
        read: impl FnOnce(&mut State) -> Result<T, CdcError>,
    ) -> rusqlite::Result<T> {
        let shared = &mut *lock(&self.shared);
        read(&mut shared.state)
            .map_err(|error| Error::ModuleError(shared.failure.insert(error).cause()))
    }

    pub(crate) fn generator(&self) -> rusqlite::Result<&Generator> {
        if let Some(generator) = self.generator.get() {
            return Ok(generator);
        }
        Generator::new(&self.shape).map(|generator| self.generator.get_or_init(|| generator))
    }
}

#[allow(unsafe_code, reason = "rusqlite has no safe way to a virtual table")]
// SAFETY: only `base` is not `Send`. Its pointers are SQLite's, which uses them on the thread that has the connection.
unsafe impl Send for VirtualTable {}

#[allow(unsafe_code, reason = "rusqlite has no safe way to a virtual table")]
// SAFETY: the struct is `repr(C)` and begins with `sqlite3_vtab`, which is all that the trait asks.
unsafe impl VTab for VirtualTable {
    type Aux = (Arc<Shape>, Arc<Mutex<Shared>>);
    type Cursor<'a> = Cursor<'a>;

    fn connect(
        connection: &mut VTabConnection,
        aux: Option<&Self::Aux>,
        _module: &str,
        _database: &str,
        _table: &str,
        _arguments: &[&str],
    ) -> rusqlite::Result<(Cow<'static, CStr>, Self)> {
        let (shape, shared) = aux.cloned().ok_or(Error::InvalidQuery)?;
        connection.config(VTabConfig::Innocuous)?;
        let declaration = CString::new(shape.declaration())?;
        let (base, plans, generator) = Default::default();
        Ok((declaration.into(), Self { base, shape, shared, plans, generator }))
    }

    fn best_index(&self, info: &mut IndexInfo) -> rusqlite::Result<bool> {
        let plan = Plan::choose(&self.shape, info)?;
        let cost = plan
            .cost(self.with_state(|state| state.index_reach(&self.shape.table, &plan.terms()))?);
        info.set_estimated_cost(cost);
        info.set_estimated_rows(cost as i64);
        let mut plans = self.plans.borrow_mut();
        let place = plans.iter().position(|known| *known == plan).unwrap_or_else(|| {
            plans.push(plan);
            plans.len() - 1
        });
        info.set_idx_num(place as i32);
        Ok(true)
    }

    fn open(&self) -> rusqlite::Result<Cursor<'_>> {
        Ok(Cursor::new(self))
    }
}
