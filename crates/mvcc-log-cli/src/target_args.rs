//! The TARGET argument and the options that go with it.

use std::ffi::OsString;

use anyhow::Result;
use clap::{Args, ValueEnum};
use mvcc_log_cdc::Source;
use mvcc_log_replicate::{Address, check_separate};

use crate::exit::usage;

#[derive(Args)]
pub(crate) struct TargetArgs {
    /// A SQLite file, postgres://USER@HOST/DATABASE, nats://HOST/STREAM or kafka://HOST/PREFIX. Credentials and TLS
    /// settings come from the URL, from the usual PG* and NATS_* variables, or for Kafka from ?config=FILE.
    target: OsString,
    /// The schema of the tables [default: public].
    #[arg(long, value_name = "NAME", help_heading = "PostgreSQL")]
    schema: Option<String>,
}

impl TargetArgs {
    pub(crate) fn address(&self, source: Option<&Source>) -> Result<Address> {
        let address = Address::parse(&self.target).map_err(|error| usage(error.to_string()))?;
        if let Some(source) = source {
            check_separate(source, &*address.target())?;
        }
        match (address, &self.schema) {
            (address, None) => Ok(address),
            #[cfg(feature = "postgres")]
            (Address::Postgres(mut address), Some(schema)) => {
                address.schema = schema.clone();
                Ok(Address::Postgres(address))
            }
            _ => Err(usage("--schema goes with a postgres:// target")),
        }
    }
}

/// The options that matter only when the target is written.
#[derive(Args)]
pub(crate) struct WritingArgs {
    /// What to do with a value that its column's type cannot hold [default: stop].
    #[arg(long, value_enum, value_name = "ACTION", help_heading = "PostgreSQL")]
    on_bad_value: Option<BadValueChoice>,
    /// The columns' types [default: as the replica has them, or native for a new one].
    #[arg(long, value_enum, help_heading = "PostgreSQL")]
    types: Option<TypesChoice>,
    /// The type of one column, such as orders.placed=timestamptz, or timestamp:ms for milliseconds since 1970. `any`
    /// holds every value. TABLE.COLUMN is a glob. Repeat it for more.
    #[arg(long = "type", value_name = "TABLE.COLUMN=TYPE", help_heading = "PostgreSQL")]
    column_types: Vec<String>,
    /// Copy the source's indexes, from now on.
    #[arg(long, help_heading = "PostgreSQL")]
    indexes: bool,
    /// Drop the copies of the source's indexes, and make no more.
    #[arg(long, conflicts_with = "indexes", help_heading = "PostgreSQL")]
    no_indexes: bool,
    /// The shape of the events [default: json; Kafka has only debezium].
    #[arg(long, value_enum, help_heading = "NATS and Kafka")]
    format: Option<EventFormat>,
    /// Write rowids and integer values as strings, for JavaScript.
    #[arg(long, help_heading = "NATS and Kafka")]
    int_strings: bool,
    /// Wrap each of Debezium's envelopes in Kafka Connect's schema and payload.
    #[arg(long, help_heading = "NATS and Kafka")]
    schemas: bool,
    /// For Kafka, do without whole old rows, and so without a temporary copy of the database.
    #[arg(long, conflicts_with = "before_images", help_heading = "NATS and Kafka")]
    no_before_images: bool,
    /// How many servers keep a stream or topic that is created [default: 3 in a cluster, else 1].
    #[arg(long, value_name = "COUNT", help_heading = "NATS and Kafka", value_parser = clap::value_parser!(u8).range(1..=5))]
    replicas: Option<u8>,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum BadValueChoice {
    /// Stop before its transaction, and name its table, column and rowid.
    Stop,
    /// Leave NULL in the column, and keep the value in the table _mvcc_log_parked.
    Park,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum TypesChoice {
    /// Every value comes back as the source has it. Dates and JSON are jsonb strings.
    Exact,
    /// What values mean: timestamp, date, time, parsed JSON, uuid and arrays.
    Native,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum EventFormat {
    /// The events of `mvcc-log changes`.
    Json,
    /// Debezium's envelope, for rows only.
    Debezium,
}

impl WritingArgs {
    #[cfg(feature = "postgres")]
    fn chosen_types(&self) -> Result<mvcc_log_replicate::ColumnTypes> {
        use mvcc_log_replicate::ColumnTypes;
        let base = match self.types {
            Some(TypesChoice::Exact) => ColumnTypes::exact(),
            Some(TypesChoice::Native) => ColumnTypes::native(),
            None => ColumnTypes::stored(),
        };
        self.column_types.iter().try_fold(base, |types, given| {
            let (pattern, name) =
                given.rsplit_once('=').ok_or_else(|| usage("--type takes TABLE.COLUMN=TYPE"))?;
            types.with(pattern, name).map_err(|error| usage(format!("--type: {error}")))
        })
    }

    pub(crate) fn applied_to(&self, address: Address) -> Result<Address> {
        let chooses_types = self.types.is_some() || !self.column_types.is_empty();
        let indexes = (self.indexes || self.no_indexes).then_some(self.indexes);
        let for_postgres = self.on_bad_value.is_some() || chooses_types || indexes.is_some();
        #[cfg(feature = "kafka")]
        if let (Address::Kafka(address), false) = (&address, for_postgres) {
            if self.format == Some(EventFormat::Json) {
                return Err(usage("a kafka:// target has only --format debezium"));
            }
            let mut address = address.clone();
            (address.schemas, address.int_strings) = (self.schemas, self.int_strings);
            (address.before_images, address.replicas) = (!self.no_before_images, self.replicas);
            return Ok(Address::Kafka(address));
        }
        if self.no_before_images {
            return Err(usage("--no-before-images goes with a kafka:// target"));
        }
        let for_nats =
            self.format.is_some() || self.int_strings || self.schemas || self.replicas.is_some();
        match (address, for_postgres, for_nats) {
            (address, false, false) => Ok(address),
            #[cfg(feature = "postgres")]
            (Address::Postgres(mut address), true, false) => {
                if self.on_bad_value == Some(BadValueChoice::Park) {
                    address.on_bad_value = mvcc_log_replicate::OnBadValue::Park;
                }
                address.types = self.chosen_types()?;
                address.indexes = indexes;
                Ok(Address::Postgres(address))
            }
            #[cfg(feature = "nats")]
            (Address::Nats(mut address), false, true) => {
                if self.format == Some(EventFormat::Debezium) {
                    address.events.format = mvcc_log_cdc::JsonFormat::Debezium;
                } else if self.schemas {
                    return Err(usage("--schemas goes with --format debezium"));
                }
                address.events.schemas = self.schemas;
                (address.events.int_strings, address.replicas) = (self.int_strings, self.replicas);
                Ok(Address::Nats(address))
            }
            _ => Err(usage(
                "--on-bad-value, --types, --type and --indexes go with a postgres:// target, and --format, --int-strings, --schemas and --replicas with a nats:// or kafka:// one",
            )),
        }
    }
}
