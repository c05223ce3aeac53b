//! One request from a browser: its way to the host, and what it gets back.

use askama::Template;
use axum::{
    extract::{FromRequestParts, multipart::MultipartError},
    http::{StatusCode, request::Parts},
    response::{Html, IntoResponse, Response},
};
use heddle_proto::{
    Empty, Identity, MAX_MESSAGE_BYTES, access_client::AccessClient, jobs_client::JobsClient,
    policies_client::PoliciesClient, queues_client::QueuesClient, reports_client::ReportsClient,
};
use heddle_server::Api;
use jiff::tz::TimeZone;
use tonic::{Code, Status};

pub(crate) struct Visit {
    api: Api,
    /// The browser's.
    pub(crate) zone: TimeZone,
}

impl FromRequestParts<()> for Visit {
    type Rejection = StatusCode;

    async fn from_request_parts(parts: &mut Parts, (): &()) -> Result<Self, StatusCode> {
        let zone = parts
            .headers
            .get("heddle-zone")
            .and_then(|name| TimeZone::get(name.to_str().ok()?).ok());
        let api = parts.extensions.remove().ok_or(StatusCode::INTERNAL_SERVER_ERROR)?;
        Ok(Self { api, zone: zone.unwrap_or(TimeZone::UTC) })
    }
}

impl Visit {
    pub(crate) fn access(&self) -> AccessClient<Api> {
        AccessClient::new(self.api.clone())
    }

    pub(crate) fn jobs(&self) -> JobsClient<Api> {
        JobsClient::new(self.api.clone()).max_decoding_message_size(MAX_MESSAGE_BYTES)
    }

    pub(crate) fn policies(&self) -> PoliciesClient<Api> {
        PoliciesClient::new(self.api.clone()).max_decoding_message_size(MAX_MESSAGE_BYTES)
    }

    pub(crate) fn queues(&self) -> QueuesClient<Api> {
        QueuesClient::new(self.api.clone()).max_decoding_message_size(MAX_MESSAGE_BYTES)
    }

    pub(crate) fn reports(&self) -> ReportsClient<Api> {
        ReportsClient::new(self.api.clone()).max_decoding_message_size(MAX_MESSAGE_BYTES)
    }

    /// Only for choosing what to offer. The host decides what is allowed.
    pub(crate) async fn identity(&self) -> Result<Identity, Refusal> {
        Ok(self.access().who_am_i(Empty {}).await?.into_inner())
    }

    pub(crate) fn time(&self, millis: Option<u64>) -> String {
        heddle_describe::time(millis, &self.zone)
    }
}

/// The script shows its message as text.
pub(crate) struct Refusal(Status);

impl Refusal {
    pub(crate) fn new(code: Code, message: impl Into<String>) -> Self {
        Self(Status::new(code, message))
    }
}

impl From<Status> for Refusal {
    fn from(status: Status) -> Self {
        Self(status)
    }
}

impl From<MultipartError> for Refusal {
    fn from(error: MultipartError) -> Self {
        Self::new(Code::InvalidArgument, format!("cannot read the form: {}", error.body_text()))
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        let status = match self.0.code() {
            Code::Unauthenticated => StatusCode::UNAUTHORIZED,
            Code::PermissionDenied => StatusCode::FORBIDDEN,
            Code::NotFound => StatusCode::NOT_FOUND,
            Code::InvalidArgument | Code::OutOfRange => StatusCode::BAD_REQUEST,
            Code::FailedPrecondition => StatusCode::CONFLICT,
            Code::ResourceExhausted => StatusCode::TOO_MANY_REQUESTS,
            Code::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
            _ => StatusCode::INTERNAL_SERVER_ERROR,
        };
        (status, self.0.message().to_owned()).into_response()
    }
}

pub(crate) type Page = Result<Html<String>, Refusal>;

/// Templates escape every value.
pub(crate) fn render(template: &impl Template) -> Page {
    template.render().map(Html).map_err(|cause| Refusal::new(Code::Internal, cause.to_string()))
}

/// The answer to a form.
#[derive(Template)]
#[template(source = "<p class=\"done\">{{ self.0 }}</p>", ext = "html")]
pub(crate) struct Done(pub(crate) String);

/// The part of a link from its `?` on.
pub(crate) fn query(fields: &impl serde::Serialize) -> String {
    format!("?{}", serde_urlencoded::to_string(fields).unwrap_or_default())
}
