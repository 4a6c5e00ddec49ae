//! Names the file behind an error in a Parquet footer, which DataFusion's planning leaves out.

use datafusion::catalog::Session;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::{DataFusionError, Result};
use datafusion::datasource::listing::{ListingTable, ListingTableUrl};
use datafusion::datasource::physical_plan::parquet::metadata::DFParquetMetadata;
use datafusion::datasource::source_as_provider;
use datafusion::execution::object_store::ObjectStoreUrl;
use datafusion::logical_expr::LogicalPlan;
use futures::{StreamExt, TryStreamExt, future};
use object_store::ObjectMeta;

pub const READING: &str = "reading the file ";

/// A file as users name it.
pub fn file_name(store: &ObjectStoreUrl, file: &ObjectMeta) -> String {
    format!(
        "{}{}",
        store.as_str().trim_start_matches("file://"),
        file.location
    )
}

/// The places that the listing tables of `plan` read.
pub fn scanned_locations(plan: &LogicalPlan) -> Vec<ListingTableUrl> {
    let mut locations = Vec::new();
    let _ = plan.apply_with_subqueries(|node| {
        if let LogicalPlan::TableScan(scan) = node
            && let Ok(provider) = source_as_provider(&scan.source)
            && let Some(table) = provider.downcast_ref::<ListingTable>()
        {
            locations.extend_from_slice(table.table_paths());
        }
        Ok(TreeNodeRecursion::Continue)
    });
    locations
}

pub async fn with_file_name(
    error: DataFusionError,
    locations: &[ListingTableUrl],
    session: &dyn Session,
) -> DataFusionError {
    use DataFusionError::{ObjectStore, ParquetError};
    // A file shorter than a footer fails in the store.
    if matches!(error.find_root(), ParquetError(_) | ObjectStore(_))
        && !error.to_string().contains(READING)
    {
        for location in locations {
            if let Ok(Some(name)) = first_unreadable(location, session).await {
                return error.context(format!("{READING}{name}"));
            }
        }
    }
    error
}

async fn first_unreadable(
    location: &ListingTableUrl,
    session: &dyn Session,
) -> Result<Option<String>> {
    let store = &session.runtime_env().object_store(location)?;
    let check = |file: ObjectMeta| async move {
        // With a cache it reads the page index too, as planning does.
        let cache = session
            .runtime_env()
            .cache_manager
            .get_file_metadata_cache();
        let reader = DFParquetMetadata::new(store, &file).with_file_metadata_cache(Some(cache));
        let footer = reader.fetch_metadata().await;
        // DataFusion skips files without bytes.
        Ok((file.size > 0 && footer.is_err()).then(|| file_name(&location.object_store(), &file)))
    };
    let files = location.list_all_files(session, store, ".parquet").await?;
    let at_once = session.config_options().execution.meta_fetch_concurrency;
    let checked = files.map_ok(check).try_buffered(at_once.into());
    checked.try_filter_map(future::ok).boxed().try_next().await
}
