//! A connection to PostgreSQL. Writes are sent together, so a commit costs one round trip.

use std::{cell::RefCell, collections::HashMap, error::Error, time::Duration};

use bytes::BytesMut;
use futures_util::FutureExt;
use tokio::runtime::Runtime;
use tokio_postgres::{
    Client, Row, Statement,
    types::{FromSql, IsNull, ToSql, Type, to_sql_checked},
};

use super::{
    db::{self, Db, Params, Result, SqlError},
    url::Url,
    value::Value,
};

const CONNECT_PATIENCE: Duration = Duration::from_secs(5);
const MOST_UNSENT: usize = 4_096;

/// Every query has an index to use, and a plan made while a table was empty must not ignore it.
const SESSION: &str = "SET search_path = heddle; SET enable_seqscan = off; SET enable_bitmapscan = off;
    SET jit = off; SET plan_cache_mode = force_generic_plan; SET statement_timeout = 0;
    SELECT set_config('synchronous_commit', 'on', false) WHERE current_setting('synchronous_commit') = 'off'";

type BoxError = Box<dyn Error + Sync + Send>;

pub(super) struct Connection {
    client: Client,
    /// It runs only during calls. It is `None` only while being dropped.
    runtime: Option<Runtime>,
    patience: Duration,
    statements: RefCell<HashMap<&'static str, Statement>>,
    unsent: RefCell<Vec<(Statement, Vec<Value<'static>>)>>,
}

impl From<tokio_postgres::Error> for SqlError {
    fn from(error: tokio_postgres::Error) -> Self {
        let Some(refusal) = error.as_db_error() else {
            return Self::Postgres(heddle_proto::route::root_cause(&error));
        };
        match refusal.code().code().get(..2) {
            _ if refusal.table() == Some("host") => {
                Self::Postgres("another host has taken the lead".into())
            }
            // Troubles with the connection, a server that is no longer the primary, deadlocks, and shutdowns.
            Some("08" | "25" | "40" | "57") => Self::Postgres(refusal.message().into()),
            _ => Self::Refused(refusal.message().into()),
        }
    }
}

fn run<T>(
    runtime: &Runtime,
    patience: Duration,
    work: impl Future<Output = Result<T, tokio_postgres::Error>>,
) -> Result<T> {
    let done = runtime.block_on(async { tokio::time::timeout(patience, work).await });
    Ok(done.map_err(|_| SqlError::Postgres("the database does not answer".into()))??)
}

/// `name` shows in `pg_stat_activity`. After any error, the connection must be dropped.
pub(super) fn connect(url: &Url, name: &str, patience: Duration) -> Result<Db> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let runtime = runtime.map_err(|cause| SqlError::Postgres(cause.to_string()))?;
    let mut config = url.config.clone();
    let connecting = run(&runtime, CONNECT_PATIENCE.min(patience), async {
        let (client, connection) = config.application_name(name).connect(url.tls.clone()).await?;
        tokio::spawn(connection);
        client.batch_execute(SESSION).await.map(|()| client)
    });
    let client = match connecting {
        Ok(client) => client,
        Err(error) => {
            // A name that is still being looked up must not hold up the next try.
            runtime.shutdown_background();
            return Err(error);
        }
    };
    let (statements, unsent) = Default::default();
    let connection = Connection { client, runtime: Some(runtime), patience, statements, unsent };
    Ok(Db::new(db::Connection::Postgres(connection.into())))
}

/// A migration, with PostgreSQL's names for SQLite's types.
pub(super) fn translate(migration: &str) -> String {
    let words = [
        (" INTEGER", " BIGINT"),
        (" REAL", " DOUBLE PRECISION"),
        (" BLOB", " BYTEA"),
        (", WITHOUT ROWID", ""),
        (" STRICT", ""),
    ];
    words.iter().fold(migration.into(), |text, (from, to)| text.replace(from, to))
}

/// Turns `?` and `?1` into `$1`.
fn number_parameters(sql: &str) -> String {
    let mut parts = sql.split('?');
    let first = parts.next().unwrap_or_default().to_owned();
    (1..).zip(parts).fold(first, |text, (number, part): (u32, _)| {
        match part.starts_with(|c: char| c.is_ascii_digit()) {
            true => format!("{text}${part}"),
            false => format!("{text}${number}{part}"),
        }
    })
}

fn owned(value: Value<'_>) -> Value<'static> {
    match value {
        Value::Null => Value::Null,
        Value::Integer(number) => Value::Integer(number),
        Value::Real(number) => Value::Real(number),
        // PostgreSQL's text cannot hold a zero byte.
        Value::Text(text) => Value::Text(text.replace('\0', "\u{fffd}").into()),
        Value::Blob(bytes) => Value::Blob(bytes.into_owned().into()),
    }
}

impl Connection {
    fn run<T>(&self, work: impl Future<Output = Result<T, tokio_postgres::Error>>) -> Result<T> {
        let runtime =
            self.runtime.as_ref().ok_or_else(|| SqlError::Postgres("it is closed".into()))?;
        run(runtime, self.patience, work)
    }

    fn bind(
        &self,
        sql: &'static str,
        params: Params<'_>,
    ) -> Result<(Statement, Vec<Value<'static>>)> {
        let values =
            params.iter().map(|param| param.to_value().map(owned)).collect::<Result<Vec<_>>>()?;
        if let Some(statement) = self.statements.borrow().get(sql) {
            return Ok((statement.clone(), values));
        }
        let types = Vec::from_iter(values.iter().map(|value| match value {
            Value::Null => Type::UNKNOWN,
            Value::Integer(_) => Type::INT8,
            Value::Real(_) => Type::FLOAT8,
            Value::Text(_) => Type::TEXT,
            Value::Blob(_) => Type::BYTEA,
        }));
        let statement = self.run(self.client.prepare_typed(&number_parameters(sql), &types))?;
        self.statements.borrow_mut().insert(sql, statement.clone());
        Ok((statement, values))
    }

    /// Sends what has been put off and then `last`, all before waiting for any answer.
    fn flush<T>(&self, last: impl Future<Output = Result<T, tokio_postgres::Error>>) -> Result<T> {
        let unsent = self.unsent.take();
        self.run(async {
            let mut answers = Vec::new();
            for (statement, values) in &unsent {
                // A request is queued when its future is first polled, so this fixes their order.
                let mut answer = Box::pin(self.client.execute_raw(statement, values));
                match answer.as_mut().now_or_never() {
                    Some(early) => _ = early?,
                    None => answers.push(answer),
                }
            }
            let earlier = async {
                for answer in answers {
                    answer.await?;
                }
                Ok(())
            };
            // The first error is the cause of the others.
            let (earlier, last) = tokio::join!(earlier, last);
            earlier.and(last)
        })
    }

    pub(super) fn send(&self, sql: &'static str, params: Params<'_>) -> Result<()> {
        let bound = self.bind(sql, params)?;
        self.unsent.borrow_mut().push(bound);
        if self.unsent.borrow().len() < MOST_UNSENT { Ok(()) } else { self.flush(async { Ok(()) }) }
    }

    pub(super) fn query(&self, sql: &'static str, params: Params<'_>) -> Result<Vec<Row>> {
        let (statement, values) = self.bind(sql, params)?;
        let values = Vec::from_iter(values.iter().map(|value| value as &(dyn ToSql + Sync)));
        self.flush(self.client.query(&statement, &values))
    }

    pub(super) fn script(&self, sql: &str) -> Result<()> {
        self.flush(self.client.batch_execute(sql))
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        // This may be inside another runtime, where waiting is not allowed.
        self.runtime.take().into_iter().for_each(Runtime::shutdown_background);
    }
}

impl ToSql for Value<'_> {
    fn to_sql(&self, kind: &Type, out: &mut BytesMut) -> Result<IsNull, BoxError> {
        match self {
            Self::Null => Ok(IsNull::Yes),
            Self::Integer(number) => number.to_sql_checked(kind, out),
            Self::Real(number) => number.to_sql_checked(kind, out),
            Self::Text(text) => text.to_sql_checked(kind, out),
            Self::Blob(bytes) => bytes.to_sql_checked(kind, out),
        }
    }

    fn accepts(_: &Type) -> bool {
        true
    }

    to_sql_checked!();
}

impl<'a> FromSql<'a> for Value<'a> {
    fn from_sql(kind: &Type, raw: &'a [u8]) -> Result<Self, BoxError> {
        Ok(match *kind {
            Type::BOOL => Self::Integer(bool::from_sql(kind, raw)?.into()),
            Type::INT4 => Self::Integer(i32::from_sql(kind, raw)?.into()),
            Type::INT8 => Self::Integer(i64::from_sql(kind, raw)?),
            Type::FLOAT8 => Self::Real(f64::from_sql(kind, raw)?),
            Type::TEXT => Self::Text(str::from_utf8(raw)?.into()),
            _ => Self::Blob(raw.into()),
        })
    }

    fn from_sql_null(_: &Type) -> Result<Self, BoxError> {
        Ok(Self::Null)
    }

    fn accepts(_: &Type) -> bool {
        true
    }
}
