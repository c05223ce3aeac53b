//! Writes states by name and times in RFC 3339, where the protocol has numbers.

use serde::{Serialize, Serializer, ser::Error};

use crate::JobState;

pub(crate) fn state<S: Serializer>(state: &i32, to: S) -> Result<S::Ok, S::Error> {
    JobState::try_from(*state).map_err(S::Error::custom)?.name().serialize(to)
}

pub(crate) fn time<S, T>(millis: &T, to: S) -> Result<S::Ok, S::Error>
where
    S: Serializer,
    T: Copy + Into<Option<u64>>,
{
    let time = (*millis).into().map(|millis| jiff::Timestamp::from_millisecond(millis as i64));
    time.transpose().map_err(S::Error::custom)?.serialize(to)
}
