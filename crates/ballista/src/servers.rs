//! What Ballista's scheduler and executors need for the sink's writes.

use std::sync::Arc;

use ballista_core::utils::default_session_builder;
use ballista_executor::executor_process::ExecutorProcessConfig;
use ballista_scheduler::config::SchedulerConfig;
use datafusion::execution::SessionStateBuilder;
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion_gpu_sink::CloudStores;

use crate::physical_codec;

/// A plan lists its input files, and a large job has many.
pub(crate) const LARGEST_MESSAGE: u32 = 512 << 20;

fn runtime() -> RuntimeEnvBuilder {
    RuntimeEnvBuilder::new().with_object_store_registry(Arc::new(CloudStores::default()))
}

/// Ballista's defaults, with the codec and the cloud stores. The scheduler needs no GPU.
pub fn scheduler_config() -> SchedulerConfig {
    let session = |config| {
        let state = SessionStateBuilder::from(default_session_builder(config)?);
        Ok(state.with_runtime_env(runtime().build_arc()?).build())
    };
    SchedulerConfig {
        override_physical_codec: Some(physical_codec()),
        override_session_builder: Some(Arc::new(session)),
        grpc_server_max_decoding_message_size: LARGEST_MESSAGE,
        grpc_server_max_encoding_message_size: LARGEST_MESSAGE,
        grpc_client_max_message_size: LARGEST_MESSAGE,
        ..Default::default()
    }
}

/// Ballista's defaults, with the codec and the cloud stores. Shuffles and spill go to `work_dir`.
pub fn executor_config(work_dir: String) -> ExecutorProcessConfig {
    // Ballista's own registry lacks the functions on lists.
    let functions = (&SessionStateBuilder::new().with_default_features().build()).into();
    ExecutorProcessConfig {
        override_function_registry: Some(Arc::new(functions)),
        work_dir: Some(work_dir.clone()),
        override_physical_codec: Some(physical_codec()),
        override_runtime_producer: Some(Arc::new(move |_| {
            runtime().with_temp_file_path(&work_dir).build_arc()
        })),
        grpc_max_decoding_message_size: LARGEST_MESSAGE,
        grpc_max_encoding_message_size: LARGEST_MESSAGE,
        ..Default::default()
    }
}
