use heddle_proto::{
    CompareRequest, Comparison, Empty, PolicyList, PolicyStatus, SetPolicyRequest, Swap,
    policies_server::Policies,
};
use tonic::Request;

use super::{Answer, Services};
use crate::store::{events, policies};

const HISTORY: u32 = 20;

#[tonic::async_trait]
impl Policies for Services {
    async fn list(&self, _: Request<Empty>) -> Answer<PolicyList> {
        Ok(PolicyList { policies: self.swapper.list().await? }.into())
    }

    async fn show(&self, request: Request<Empty>) -> Answer<PolicyStatus> {
        let call = self.open(request)?.0;
        let status = call.engine.read(|engine| Ok(engine.policy_status())).await?;
        let add_past = move |db: &_| {
            let (faults, history) = (policies::faults(db)?, events::policy_changes(db, HISTORY)?);
            Ok(PolicyStatus { faults, history, ..status })
        };
        Ok(call.readers.read(add_past).await?.into())
    }

    async fn compare(&self, request: Request<CompareRequest>) -> Answer<Comparison> {
        let (call, request) = self.open(request)?;
        Ok(self.compare_policies(call, request).await?.into())
    }

    async fn set(&self, request: Request<SetPolicyRequest>) -> Answer<Swap> {
        let (call, request) = self.open(request)?;
        Ok(self.swapper.set(request, call.by.name().into()).await?.into())
    }

    async fn rollback(&self, request: Request<Empty>) -> Answer<Swap> {
        Ok(self.swapper.roll_back(self.open(request)?.0.by.name().into()).await?.into())
    }
}
