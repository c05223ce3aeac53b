//! The values that pass to and from either database.

use std::{borrow::Cow, sync::Arc};

use heddle_core::Outcome;
use prost::Message;
use serde::{Serialize, de::DeserializeOwned};

use super::db::{Result, SqlError};

#[derive(Debug)]
pub(super) enum Value<'a> {
    Null,
    Integer(i64),
    Real(f64),
    Text(Cow<'a, str>),
    Blob(Cow<'a, [u8]>),
}

pub(super) trait ToValue {
    fn to_value(&self) -> Result<Value<'_>>;
}

pub(super) trait FromValue: Sized {
    fn from_value(value: Value<'_>) -> Result<Self>;
}

pub(super) struct Json<T>(pub(super) T);

pub(super) struct Proto<T>(pub(super) T);

fn mistyped<T>() -> Result<T> {
    Err(SqlError::content("a column holds the wrong type of value"))
}

macro_rules! integers {
    ($($type:ty),*) => {$(
        impl ToValue for $type {
            fn to_value(&self) -> Result<Value<'_>> {
                i64::try_from(*self).map(Value::Integer).map_err(SqlError::content)
            }
        }

        impl FromValue for $type {
            fn from_value(value: Value<'_>) -> Result<Self> {
                let Value::Integer(number) = value else { return mistyped() };
                number.try_into().map_err(SqlError::content)
            }
        }
    )*};
}
integers!(u16, i32, u32, u64, usize);

/// Each line gives a type, its variant, and the ways there and back.
macro_rules! plain {
    ($($type:ty, $variant:ident, $to:expr, $from:expr;)*) => {$(
        impl ToValue for $type {
            fn to_value(&self) -> Result<Value<'_>> {
                Ok(Value::$variant($to(self)))
            }
        }

        impl FromValue for $type {
            fn from_value(value: Value<'_>) -> Result<Self> {
                let Value::$variant(inner) = value else { return mistyped() };
                Ok($from(inner))
            }
        }
    )*};
}
plain! {
    bool, Integer, |&flag| i64::from(flag), |number| number != 0;
    f64, Real, f64::clone, f64::from;
    String, Text, Cow::from, Cow::into_owned;
    Arc<str>, Text, Cow::Borrowed, Arc::from;
    Vec<u8>, Blob, Cow::from, Cow::into_owned;
}

impl ToValue for &str {
    fn to_value(&self) -> Result<Value<'_>> {
        Ok(Value::Text((*self).into()))
    }
}

impl ToValue for &[u8] {
    fn to_value(&self) -> Result<Value<'_>> {
        Ok(Value::Blob((*self).into()))
    }
}

impl<T: ToValue> ToValue for Option<T> {
    fn to_value(&self) -> Result<Value<'_>> {
        self.as_ref().map_or(Ok(Value::Null), T::to_value)
    }
}

impl<T: FromValue> FromValue for Option<T> {
    fn from_value(value: Value<'_>) -> Result<Self> {
        if matches!(value, Value::Null) { Ok(None) } else { T::from_value(value).map(Some) }
    }
}

impl<T: Serialize> ToValue for Json<T> {
    fn to_value(&self) -> Result<Value<'_>> {
        Ok(Value::Text(serde_json::to_string(&self.0).map_err(SqlError::content)?.into()))
    }
}

impl<T: DeserializeOwned> FromValue for Json<T> {
    fn from_value(value: Value<'_>) -> Result<Self> {
        let Value::Text(text) = value else { return mistyped() };
        serde_json::from_str(&text).map(Self).map_err(SqlError::content)
    }
}

impl<T: Message + Default> FromValue for Proto<T> {
    fn from_value(value: Value<'_>) -> Result<Self> {
        let Value::Blob(bytes) = value else { return mistyped() };
        T::decode(&*bytes).map(Self).map_err(SqlError::content)
    }
}

impl FromValue for Outcome {
    fn from_value(value: Value<'_>) -> Result<Self> {
        let Value::Text(name) = value else { return mistyped() };
        name.parse().map_err(SqlError::content)
    }
}
