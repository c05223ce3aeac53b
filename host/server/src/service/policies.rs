use heddle_proto::{
    Empty, PolicyList, PolicyStatus, SetPolicyRequest, Swap, policies_server::Policies,
};
use tonic::Request;

use super::{Answer, Services};

#[tonic::async_trait]
impl Policies for Services {
    async fn list(&self, _: Request<Empty>) -> Answer<PolicyList> {
        Ok(PolicyList { policies: self.swapper.list().await? }.into())
    }

    async fn show(&self, request: Request<Empty>) -> Answer<PolicyStatus> {
        Ok(self.open(request)?.0.engine.read(|engine| engine.policy_status()).await?.into())
    }

    async fn set(&self, request: Request<SetPolicyRequest>) -> Answer<Swap> {
        let (call, request) = self.open(request)?;
        Ok(self.swapper.set(request, call.by.name().into()).await?.into())
    }

    async fn rollback(&self, request: Request<Empty>) -> Answer<Swap> {
        Ok(self.swapper.roll_back(self.open(request)?.0.by.name().into()).await?.into())
    }
}
