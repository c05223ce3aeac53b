//! The dashboard. Every address gives the same empty shell, whose script asks for the page under
//! `/view`, again and again, and posts forms under `/act`.
//!
//! The script sends the session's secret in a header. A cookie would go to every other port of the
//! machine too, where any user can listen; and with none, another site has nothing to borrow.

mod figures;
mod job;
mod jobs;
mod nodes;
mod overview;
mod plot;
mod policy;
mod queues;
mod timeline;
mod usage;
mod visit;

use axum::{
    Json, Router,
    extract::DefaultBodyLimit,
    http::{HeaderName, HeaderValue, StatusCode, header},
    middleware::map_response,
    response::{IntoResponse, Response},
    routing::{MethodRouter, get, post},
};
use heddle_proto::{Empty, Session, route::UNTOUCHED_HEADER};
use tonic::Code;

use crate::visit::{Refusal, Visit};

const CONTENT_POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
    connect-src 'self'; form-action 'none'; base-uri 'none'; frame-ancestors 'none'";
const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";
/// A policy, and room for its settings.
const UPLOAD_BYTES: usize = heddle_sandbox::MAX_COMPONENT_BYTES + (1 << 20);

pub fn pages() -> Router {
    let views = Router::new()
        .route("/overview", get(overview::page))
        .route("/jobs", get(jobs::page))
        .route("/jobs/{id}", get(job::page))
        .route("/jobs/{id}/log", get(job::log))
        .route("/queues", get(queues::page))
        .route("/nodes", get(nodes::list))
        .route("/nodes/{name}", get(nodes::one))
        .route("/policy", get(policy::page))
        .route("/policy/chooser", get(policy::chooser))
        .route("/usage", get(usage::page))
        .fallback(async || Refusal::new(Code::NotFound, "there is no such page"));
    let uploads = Router::new()
        .route("/policy/compare", post(policy::compare))
        .route("/policy/swap", post(policy::swap))
        .layer(DefaultBodyLimit::max(UPLOAD_BYTES));
    let acts = uploads
        .route("/policy/roll-back", post(policy::roll_back))
        .route("/jobs/{id}/cancel", post(job::cancel))
        .route("/nodes/{name}/{change}", post(nodes::drain))
        .route("/sign-in", post(sign_in))
        .route("/sign-out", post(sign_out));
    Router::new()
        .nest("/view", views)
        .nest("/act", acts)
        .route("/metrics", get(metrics))
        .route("/app.js", asset("text/javascript", include_str!("../assets/app.js")))
        .route("/morph.js", asset("text/javascript", include_str!("../assets/morph.js")))
        .route("/host.js", asset("text/javascript", include_str!("../assets/host.js")))
        .route("/log.js", asset("text/javascript", include_str!("../assets/log.js")))
        .route("/style.css", asset("text/css", include_str!("../assets/style.css")))
        .route("/icon.svg", asset("image/svg+xml", include_str!("../assets/icon.svg")))
        .fallback(asset("text/html; charset=utf-8", include_str!("../assets/shell.html")))
        .layer(map_response(harden))
}

fn asset(kind: &'static str, text: &'static str) -> MethodRouter {
    get(async move || ([(header::CONTENT_TYPE, kind)], text))
}

async fn harden(mut response: Response) -> Response {
    let headers = [
        (header::CONTENT_SECURITY_POLICY, CONTENT_POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::REFERRER_POLICY, "no-referrer"),
        (header::CACHE_CONTROL, "no-store"),
        (HeaderName::from_static("cross-origin-opener-policy"), "same-origin"),
        (HeaderName::from_static("cross-origin-resource-policy"), "same-origin"),
    ];
    response
        .headers_mut()
        .extend(headers.map(|(name, value)| (name, HeaderValue::from_static(value))));
    response
}

async fn sign_in(visit: Visit) -> Result<Json<Session>, Refusal> {
    Ok(Json(visit.access().open_session(Empty {}).await?.into_inner()))
}

async fn sign_out(visit: Visit) -> Result<StatusCode, Refusal> {
    visit.access().close_session(Empty {}).await?;
    Ok(StatusCode::NO_CONTENT)
}

async fn metrics(visit: Visit) -> Result<impl IntoResponse, Refusal> {
    let text = match visit.reports().metrics(Empty {}).await {
        Ok(answer) => answer.into_inner().open_metrics,
        // A standby cannot check a token, and has only this to say.
        Err(status) if status.metadata().contains_key(UNTOUCHED_HEADER) => {
            "# TYPE heddle_leading gauge\nheddle_leading 0\n# EOF\n".into()
        }
        Err(status) if status.code() == Code::Unauthenticated => {
            let advice = "this needs a bearer token that is in force; `heddle token create --metrics` makes one";
            return Err(Refusal::new(Code::Unauthenticated, advice));
        }
        Err(status) => return Err(status.into()),
    };
    Ok(([(header::CONTENT_TYPE, OPEN_METRICS)], text))
}
