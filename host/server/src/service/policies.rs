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

    async fn show(&self, _: Request<Empty>) -> Answer<PolicyStatus> {
        Ok(self.engine.read(|engine| engine.policy_status()).await?.into())
    }

    async fn set(&self, request: Request<SetPolicyRequest>) -> Answer<Swap> {
        Ok(self.swapper.set(request.into_inner()).await?.into())
    }

    async fn rollback(&self, _: Request<Empty>) -> Answer<Swap> {
        Ok(self.swapper.roll_back().await?.into())
    }
}
