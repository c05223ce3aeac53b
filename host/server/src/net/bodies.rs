//! Keeps watch over a call for as long as its request and its answer are flowing.

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use http_body::{Body as HttpBody, Frame};
use tokio_util::sync::WaitForCancellationFutureOwned;
use tonic::{Status, body::Body};

use crate::{Error, access::OpenCall};

type Next = Poll<Option<Result<Frame<Bytes>, Status>>>;

/// A request whose bytes count against its user.
pub(super) struct Metered {
    pub(super) body: Body,
    pub(super) call: Arc<OpenCall>,
}

impl HttpBody for Metered {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Next {
        let frame = ready!(Pin::new(&mut self.body).poll_frame(context)).transpose()?;
        self.call.receive(frame.iter().flat_map(Frame::data_ref).map(Bytes::len).sum())?;
        Poll::Ready(frame.map(Ok))
    }
}

/// An answer that ends early if its caller's token is revoked.
pub(super) struct Guarded {
    pub(super) body: Body,
    pub(super) revoked: Option<Pin<Box<WaitForCancellationFutureOwned>>>,
    pub(super) _call: Option<Arc<OpenCall>>,
}

impl HttpBody for Guarded {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Next {
        if self.revoked.take_if(|revoked| revoked.as_mut().poll(context).is_ready()).is_none() {
            return Pin::new(&mut self.body).poll_frame(context);
        }
        self.body = Body::empty();
        let mut trailers = http::HeaderMap::new();
        Status::from(Error::UnknownToken).add_header(&mut trailers)?;
        Poll::Ready(Some(Ok(Frame::trailers(trailers))))
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }
}
