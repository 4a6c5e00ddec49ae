//! Builds the session that the flags describe.

use std::env;
use std::num::NonZeroUsize;
use std::sync::Arc;

use datafusion::error::Result;
use datafusion::execution::SessionStateBuilder;
use datafusion::execution::memory_pool::{
    FairSpillPool, GreedyMemoryPool, MemoryPool, TrackConsumersPool,
};
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::prelude::{SessionConfig, SessionContext};
use datafusion_cli::catalog::DynamicObjectStoreCatalog;
use datafusion_cli::functions::{
    ListFilesCacheFunc, MetadataCacheFunc, ParquetMetadataFunc, StatisticsCacheFunc,
};
use datafusion_cli::object_storage::StdinCarriesCommands;
use datafusion_cli::object_storage::instrumented::InstrumentedObjectStoreRegistry;
use datafusion_cli::pool_type::PoolType;
use datafusion_gpu_sink::{GpuSinkExt, ProgressListener};

use crate::Adapt;
use crate::args::Args;

/// Where a shell differs from the library's defaults, unless the environment sets the option.
const SHELL_DEFAULTS: [(&str, &str); 2] = [
    ("datafusion.explain.format", "tree"),
    ("datafusion.format.null", "NULL"),
];

pub async fn build(
    args: &Args,
    stores: Arc<InstrumentedObjectStoreRegistry>,
    listener: Arc<ProgressListener>,
    adapt: impl Adapt,
) -> Result<SessionContext> {
    let mut runtime = RuntimeEnvBuilder::new().with_object_store_registry(stores);
    if let Some(limit) = args.memory_limit {
        runtime = runtime.with_memory_pool(memory_pool(args, limit));
    }
    if let Some(limit) = args.disk_limit {
        runtime = runtime.with_max_temp_directory_size(limit);
    }
    let state = SessionStateBuilder::new()
        .with_config(config(args)?.with_extension(listener))
        .with_runtime_env(runtime.build_arc()?)
        .with_default_features();
    let state = adapt(state).await?.with_gpu_sink().build();

    let ctx = SessionContext::from(state).enable_url_table();
    ctx.refresh_catalogs().await?;
    let catalogs = Arc::clone(ctx.state().catalog_list());
    ctx.register_catalog_list(Arc::new(DynamicObjectStoreCatalog::new(
        catalogs,
        ctx.state_weak_ref(),
    )));

    let caches = || Arc::clone(&ctx.runtime_env().cache_manager);
    ctx.register_udtf("parquet_metadata", Arc::new(ParquetMetadataFunc {}));
    ctx.register_udtf("metadata_cache", Arc::new(MetadataCacheFunc::new(caches())));
    ctx.register_udtf(
        "statistics_cache",
        Arc::new(StatisticsCacheFunc::new(caches())),
    );
    ctx.register_udtf(
        "list_files_cache",
        Arc::new(ListFilesCacheFunc::new(caches())),
    );
    Ok(ctx)
}

fn config(args: &Args) -> Result<SessionConfig> {
    let mut config = SessionConfig::from_env()?.with_information_schema(true);
    for (option, value) in SHELL_DEFAULTS {
        if env::var_os(option.replace('.', "_").to_uppercase()).is_none() {
            config.options_mut().set(option, value)?;
        }
    }
    if let Some(rows) = args.batch_size {
        config = config.with_batch_size(rows.get());
    }
    if args.stdin_carries_sql() {
        config.set_extension(Arc::new(StdinCarriesCommands));
    }
    Ok(config)
}

fn memory_pool(args: &Args, limit: u64) -> Arc<dyn MemoryPool> {
    fn tracked(pool: impl MemoryPool + 'static, consumers: usize) -> Arc<dyn MemoryPool> {
        match NonZeroUsize::new(consumers) {
            Some(consumers) => Arc::new(TrackConsumersPool::new(pool, consumers)),
            None => Arc::new(pool),
        }
    }
    let limit = usize::try_from(limit).unwrap_or(usize::MAX);
    match args.mem_pool_type {
        PoolType::Greedy => tracked(GreedyMemoryPool::new(limit), args.top_memory_consumers),
        PoolType::Fair => tracked(FairSpillPool::new(limit), args.top_memory_consumers),
    }
}
