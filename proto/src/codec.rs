//! Refuses a request of too many parts before decoding it. An empty part takes two bytes to send,
//! and hundreds to hold.

use std::{marker::PhantomData, sync::LazyLock};

use bytes::Buf;
use prost::{
    Message, Name,
    encoding::{DecodeContext, WireType, decode_key, decode_varint, skip_field},
};
use prost_reflect::{DescriptorPool, Kind, MessageDescriptor};
use tonic::{Status, codec::DecodeBuf};
use tonic_prost::{ProstDecoder, ProstEncoder};

use crate::{DESCRIPTORS, MAX_REQUEST_PARTS};

static PROTOCOL: LazyLock<DescriptorPool> =
    LazyLock::new(|| DescriptorPool::decode(DESCRIPTORS).unwrap_or_default());

/// `None` for an answer, which may have any number of parts.
fn request_named(name: &str) -> Option<MessageDescriptor> {
    let methods = PROTOCOL.services().flat_map(|service| Vec::from_iter(service.methods()));
    methods.map(|method| method.input()).find(|input| input.full_name() == name)
}

/// The next field's number, with its bytes if it has a length.
fn next_field<'a>(rest: &mut &'a [u8]) -> Option<(u32, Option<&'a [u8]>)> {
    match decode_key(rest).ok()? {
        (number, WireType::LengthDelimited) => {
            let length = decode_varint(rest).ok()?.try_into().ok()?;
            Some((number, Some(rest.split_off(..length)?)))
        }
        (number, other) => {
            skip_field(other, number, rest, DecodeContext::default()).ok().map(|()| (number, None))
        }
    }
}

/// `None` if it is garbled. Decoding would find that out only after it had built a part that overruns its parent.
fn has_too_many_parts(request: MessageDescriptor, bytes: &[u8]) -> Option<bool> {
    let (mut open, mut parts) = (vec![(request, bytes)], 0);
    while let Some((kind, rest)) = open.last_mut().filter(|_| parts <= MAX_REQUEST_PARTS) {
        if rest.is_empty() {
            open.pop();
            continue;
        }
        let (number, inner) = next_field(rest)?;
        let field = kind.get_field(number).map(|field| field.kind());
        if let (Some(Kind::Message(part)), Some(inner)) = (field, inner) {
            open.push((part, inner));
            parts += 1;
        }
    }
    Some(parts > MAX_REQUEST_PARTS)
}

pub(crate) struct Codec<T, U>(PhantomData<(T, U)>);

impl<T, U> Default for Codec<T, U> {
    fn default() -> Self {
        Self(PhantomData)
    }
}

impl<T: Message + 'static, U: Name + Default + 'static> tonic::codec::Codec for Codec<T, U> {
    type Encode = T;
    type Decode = U;
    type Encoder = ProstEncoder<T>;
    type Decoder = Decoder<U>;

    fn encoder(&mut self) -> Self::Encoder {
        ProstEncoder::new(Default::default())
    }

    fn decoder(&mut self) -> Self::Decoder {
        Decoder(ProstDecoder::new(Default::default()))
    }
}

pub(crate) struct Decoder<U>(ProstDecoder<U>);

impl<U: Name + Default> tonic::codec::Decoder for Decoder<U> {
    type Item = U;
    type Error = Status;

    fn decode(&mut self, message: &mut DecodeBuf<'_>) -> Result<Option<U>, Status> {
        if message.remaining() > 2 * MAX_REQUEST_PARTS
            && let Some(request) = request_named(&U::full_name())
            && has_too_many_parts(request, message.chunk())
                .ok_or_else(|| Status::invalid_argument("the request is garbled"))?
        {
            let cause = format!("the request has more than {MAX_REQUEST_PARTS} parts");
            return Err(Status::invalid_argument(cause));
        }
        self.0.decode(message)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{JobSpec, SubmitAllRequest, SubmitRequest};

    #[test]
    fn parts_are_counted_at_any_depth_and_data_that_looks_like_them_is_not() {
        let check = |bytes: &[u8]| {
            request_named("heddle.v1.SubmitRequest")
                .and_then(|kind| has_too_many_parts(kind, bytes))
        };
        let stage = JobSpec { stages: vec![Default::default()], ..Default::default() };
        let stages = |count| stage.encode_to_vec().repeat(count);
        let request = |job: Vec<u8>| {
            let mut bytes = Vec::new();
            prost::encoding::bytes::encode(1, &job, &mut bytes);
            bytes
        };
        assert_eq!(check(&request(stages(MAX_REQUEST_PARTS - 1))), Some(false));
        assert_eq!(check(&request(stages(MAX_REQUEST_PARTS))), Some(true));
        let job = JobSpec { environment: stages(MAX_REQUEST_PARTS).into(), ..Default::default() };
        let data = SubmitRequest { job: Some(job), ..Default::default() }.encode_to_vec();
        assert_eq!([check(&data), check(&data[..100])], [Some(false), None]);

        // Its one request claims three bytes, and the job in that claims more.
        let overrun = [&[0x0a, 3][..], &request(stages(1_000))].concat();
        assert!(SubmitAllRequest::decode(&overrun[..]).is_err());
        let kind = request_named("heddle.v1.SubmitAllRequest");
        assert_eq!(kind.map(|kind| has_too_many_parts(kind, &overrun)), Some(None));
    }
}
