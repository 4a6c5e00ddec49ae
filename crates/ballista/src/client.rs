//! A session's link to a scheduler.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use ballista_core::execution_plans::execute_physical_plan;
use ballista_core::extension::{SessionConfigExt, SessionStateExt};
use datafusion::common::{Result, config_datafusion_err, exec_datafusion_err, exec_err};
use datafusion::execution::{SendableRecordBatchStream, SessionStateBuilder, TaskContext};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion_gpu_sink::cluster::{Cluster, WriteOn};
use datafusion_proto::protobuf::PhysicalPlanNode;
use futures::{TryStreamExt, stream};
use reqwest::Method;
use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};
use tokio::runtime::{Handle, RuntimeFlavor};
use url::Url;

use crate::physical_codec;
use crate::servers::LARGEST_MESSAGE;

const DEFAULT_PORT: u16 = 50050;
const REPLY_LIMIT: Duration = Duration::from_secs(10);

/// The scheduler of a running cluster.
#[derive(Clone, Debug)]
pub struct Scheduler {
    host: String,
    port: u16,
}

impl Scheduler {
    /// From `host`, `host:port`, or a URL such as `df://host:50050`.
    pub fn at(address: &str) -> Result<Self> {
        let bare = address.trim().rsplit("://").next().unwrap_or_default();
        let url = Url::parse(&format!("df://{bare}")).ok();
        let parts = url
            .as_ref()
            .and_then(|url| Some((url.host_str()?, url.port())));
        let (host, port) = parts
            .ok_or_else(|| config_datafusion_err!("'{address}' is not a scheduler's host:port"))?;
        Ok(Self {
            host: host.into(),
            port: port.unwrap_or(DEFAULT_PORT),
        })
    }

    /// Its name or address.
    pub fn host(&self) -> &str {
        &self.host
    }

    /// The port of both its gRPC and its REST service.
    pub fn port(&self) -> u16 {
        self.port
    }

    fn url(&self) -> String {
        format!("http://{}:{}", self.host, self.port)
    }

    /// The cores that each executor offers.
    pub async fn executor_cores(&self) -> Result<Vec<usize>> {
        #[derive(Deserialize)]
        struct Executor {
            specification: Specification,
        }
        #[derive(Deserialize)]
        struct Specification {
            vcores: usize,
        }
        let executors: Vec<Executor> = self.ask(Method::GET, "executors").await?;
        Ok(executors
            .iter()
            .map(|executor| executor.specification.vcores)
            .collect())
    }

    /// Makes a session run its queries and writes on this cluster. Call `with_gpu_sink` afterwards.
    ///
    /// `target_partitions` becomes the number of cores that the executors have now, which gives
    /// each of them one write task.
    pub async fn connect(&self, session: SessionStateBuilder) -> Result<SessionStateBuilder> {
        let cores: usize = self.executor_cores().await?.iter().sum();
        if cores == 0 {
            return exec_err!("the scheduler at {} has no executors", self.url());
        }
        let mut state = session.build().upgrade_for_ballista(self.url())?;
        *state.config_mut() = (state.config().clone())
            .with_target_partitions(cores)
            .with_ballista_grpc_client_max_message_size(LARGEST_MESSAGE as usize)
            .with_extension(Arc::new(WriteOn(Arc::new(self.clone()))));
        Ok(state.into())
    }

    async fn ask<T: DeserializeOwned>(&self, method: Method, path: &str) -> Result<T> {
        let url = self.url();
        let reply = async {
            let client = reqwest::Client::builder()
                .no_proxy()
                .timeout(REPLY_LIMIT)
                .build()?;
            let reply = client
                .request(method, format!("{url}/api/{path}"))
                .send()
                .await?;
            Ok::<_, Box<dyn std::error::Error + Send + Sync>>(serde_json::from_slice(
                &reply.error_for_status()?.bytes().await?,
            )?)
        };
        reply
            .await
            .map_err(|error| exec_datafusion_err!("no scheduler answers at {url}: {error}"))
    }

    async fn cancel(&self, name: &str) -> Result<()> {
        #[derive(Deserialize)]
        struct Job {
            job_id: String,
            job_name: String,
        }
        let jobs: Vec<Job> = self.ask(Method::GET, "jobs").await?;
        for job in jobs.iter().filter(|job| job.job_name == name) {
            self.ask::<IgnoredAny>(Method::PATCH, &format!("job/{}", job.job_id))
                .await?;
        }
        Ok(())
    }
}

/// Cancels a job that nobody waits for any more, which Ballista would run to its end.
struct Abandoned(Option<(Scheduler, String)>);

impl Drop for Abandoned {
    fn drop(&mut self) {
        let (Some((scheduler, name)), Ok(runtime)) = (self.0.take(), Handle::try_current()) else {
            return;
        };
        let cancel = async move {
            if let Err(error) = scheduler.cancel(&name).await {
                log::warn!("the job '{name}' may still be running, but publishes nothing: {error}");
            }
        };
        // The process may exit next.
        match runtime.runtime_flavor() {
            RuntimeFlavor::MultiThread => tokio::task::block_in_place(|| runtime.block_on(cancel)),
            _ => drop(runtime.spawn(cancel)),
        }
    }
}

#[async_trait]
impl Cluster for Scheduler {
    async fn run(
        &self,
        plan: Arc<dyn ExecutionPlan>,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        let name = format!("write {}", uuid::Uuid::new_v4().simple());
        let (schema, config) = (
            plan.schema(),
            context
                .session_config()
                .clone()
                .with_ballista_job_name(&name),
        );
        let mut abandoned = Abandoned(Some((self.clone(), name)));
        let job = async {
            let (settings, codec) = (config.ballista_config(), physical_codec());
            let reports = execute_physical_plan::<PhysicalPlanNode>(
                self.url(),
                &settings,
                plan,
                &*codec,
                context.session_id(),
                config,
            );
            reports.await?.try_collect::<Vec<_>>().await
        };
        let reports = job.await;
        abandoned.0 = None;
        Ok(Box::pin(RecordBatchStreamAdapter::new(
            schema,
            stream::iter(reports?.into_iter().map(Ok)),
        )))
    }
}
