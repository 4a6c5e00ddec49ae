//! Everything about a write that is known, and checked, before it reads a row.

use std::collections::BTreeSet;
use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion::common::config::TableParquetOptions;
use datafusion::common::{Result, config_err, plan_datafusion_err, plan_err};
use datafusion::datasource::listing::ListingTableUrl;
use datafusion::execution::runtime_env::RuntimeEnv;
use datafusion::physical_expr::PhysicalSortExpr;
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_expr::utils::collect_columns;
use parquet::file::metadata::SortingColumn;

use super::keys;
use crate::cuda::Device;
use crate::engine::{gpu, held_schema};
use crate::format::Layout;
use crate::options::{Engine, FloatEncoding, GpuOptions};
use crate::store::Target;

const MAX_WORKERS: usize = 64;
const MAX_LEAVES: usize = 32_768;

/// Where rows go.
#[derive(Clone, Debug)]
pub struct Destination {
    pub url: ListingTableUrl,
    pub single_file: bool,
    pub key_names: Vec<String>,
    pub keep_keys: bool,
}

impl Destination {
    pub fn target(&self, runtime: &RuntimeEnv) -> Result<Target> {
        let store = runtime.object_store(&self.url)?;
        Ok(Target {
            // A store shows what it wraps, and that is the only way to see through a wrapper.
            local: self.url.scheme() == "file"
                && store.to_string().contains("LocalFileSystem(file:///)"),
            store,
            path: self.url.prefix().clone(),
            single_file: self.single_file,
            key_names: self.key_names.clone(),
        })
    }

    /// The target as users name it, without any credentials in its URL.
    pub fn location(&self) -> String {
        match self.url.get_url() {
            url if url.scheme() == "file" => format!("/{}", self.url.prefix()),
            url => {
                let port = url
                    .port()
                    .map(|port| format!(":{port}"))
                    .unwrap_or_default();
                format!(
                    "{}://{}{port}/{}",
                    url.scheme(),
                    url.host_str().unwrap_or_default(),
                    self.url.prefix()
                )
            }
        }
    }

    /// Makes tables that overlap the target list their files again.
    pub fn forget_listings(&self, runtime: &RuntimeEnv) {
        let Some(cache) = runtime.cache_manager.get_list_files_cache() else {
            return;
        };
        for listed in cache.list_entries().into_keys() {
            if listed.path.prefix_matches(self.url.prefix())
                || self.url.prefix().prefix_matches(&listed.path)
            {
                cache.remove(&listed);
            }
        }
    }
}

#[derive(Debug)]
pub struct WriteSpec {
    pub destination: Destination,
    pub options: GpuOptions,
    /// The first columns of the input. Any more are there to be sorted by.
    pub schema: SchemaRef,
    pub key_columns: Vec<usize>,
    pub file_columns: Vec<usize>,
    pub layout: Layout,
    /// The order that the sink puts each key's rows in; empty to keep them as they come.
    pub sort: Vec<PhysicalSortExpr>,
    /// Whether sort keys can be of any length.
    pub sort_keys_vary: bool,
    /// The file columns as windows hold them, then the sort keys if there are any.
    pub held: SchemaRef,
}

impl WriteSpec {
    /// `sort` comes with the schema of the whole input.
    /// `declared_order` goes in the footers, whether `sort` or the input brings it about.
    pub fn new(
        destination: Destination,
        schema: SchemaRef,
        parquet: &TableParquetOptions,
        options: GpuOptions,
        (mut sort, input): (Vec<PhysicalSortExpr>, &Schema),
        declared_order: &[PhysicalSortExpr],
    ) -> Result<Self> {
        check_options(&options)?;
        // DataFusion adds that one pattern itself, to a table whose schema it infers.
        if destination
            .url
            .get_glob()
            .as_ref()
            .is_some_and(|pattern| pattern.as_str() != "*.parquet")
        {
            return plan_err!(
                "the target is read as a pattern, because of a '*', '?' or '[' in it; give it as a file:// URL"
            );
        }
        let mut key_columns = Vec::new();
        for name in &destination.key_names {
            let index = schema
                .index_of(name)
                .map_err(|error| plan_datafusion_err!("cannot partition by '{name}': {error}"))?;
            if key_columns.contains(&index) {
                return plan_err!("'{name}' is a partition key twice; name it once");
            }
            keys::check_type(schema.field(index))?;
            key_columns.push(index);
        }
        let file_columns: Vec<_> = (0..schema.fields().len())
            .filter(|index| destination.keep_keys || !key_columns.contains(index))
            .collect();
        if file_columns.is_empty() {
            return plan_err!(
                "the files would have no columns, as every column is a partition key; \
                 select another column, or set execution.keep_partition_by_columns"
            );
        }

        let split_floats = options.float_encoding == FloatEncoding::ByteStreamSplit;
        let mut layout = Layout::new(
            Arc::new(schema.project(&file_columns)?),
            parquet,
            split_floats,
            &destination.key_names,
        )?;
        if layout.leaves.len() > MAX_LEAVES {
            return plan_err!(
                "the files would have {} leaf columns, and the limit is {MAX_LEAVES}",
                layout.leaves.len()
            );
        }
        layout.sorting_columns =
            sorting_columns(declared_order, &key_columns, &file_columns, &layout);

        // A key is the same in all rows of a file, unless several values share a directory.
        let is_constant = |index: usize| {
            key_columns.contains(&index) && !keys::merges_values(schema.field(index).data_type())
        };
        sort.retain(|key| !column_index(key).is_some_and(is_constant));
        let sort_types = sort
            .iter()
            .map(|key| key.expr.data_type(input))
            .collect::<Result<Vec<_>>>()?;
        let sort_keys_vary = sort_types
            .iter()
            .any(|data_type| !data_type.is_primitive() && *data_type != DataType::Boolean);
        // Sorted runs are read back in large batches, where narrow dictionary keys could overflow.
        let mut held = held_schema(&layout.schema, sort.is_empty())
            .fields()
            .to_vec();
        if !sort.is_empty() {
            held.push(Arc::new(Field::new("sort key", DataType::Binary, false)));
        }

        Ok(Self {
            destination,
            options,
            schema,
            key_columns,
            file_columns,
            layout,
            sort,
            sort_keys_vary,
            held: Arc::new(Schema::new(held)),
        })
    }

    /// Refuses `gpu.engine = 'gpu'` where this machine cannot honour it.
    pub fn for_this_machine(self) -> Result<Self> {
        if self.options.engine == Engine::Gpu {
            let column = self
                .host_columns()
                .into_iter()
                .next()
                .map(|(name, reason)| format!("column '{name}': {reason}"));
            if let Some(reason) = self.reason_against_gpu().or(column) {
                return plan_err!("gpu.engine is 'gpu', but {reason}");
            }
        }
        Ok(self)
    }

    /// One for each worker. A write without keys has nothing to deal out.
    pub fn devices(&self) -> &[usize] {
        match self.key_columns.is_empty() {
            true => &self.options.devices[..1],
            false => &self.options.devices,
        }
    }

    /// The input's columns whose values the host needs: the keys, and what is sorted by.
    pub fn looked_at(&self) -> BTreeSet<usize> {
        let sorted_by = self.sort.iter().flat_map(|key| collect_columns(&key.expr));
        sorted_by
            .map(|column| column.index())
            .chain(self.key_columns.iter().copied())
            .collect()
    }

    /// Why the whole write cannot use the GPU, as far as is known without a context on it.
    pub fn reason_against_gpu(&self) -> Option<String> {
        if self.layout.properties.content_defined_chunking().is_some() {
            return Some("only the CPU engine does content-defined chunking".into());
        }
        self.devices()
            .iter()
            .find_map(|ordinal| Some(Device::probe(*ordinal).err()?.to_string()))
    }

    /// The columns that the CPU encodes even when the GPU is used, each with the reason.
    pub fn host_columns(&self) -> Vec<(String, String)> {
        gpu::host_reasons(&self.held)
    }
}

fn check_options(options: &GpuOptions) -> Result<()> {
    options.validate()?;
    if options.devices.len() > MAX_WORKERS {
        return config_err!(
            "gpu.devices names {} devices, and the limit is {MAX_WORKERS}",
            options.devices.len()
        );
    }
    if options
        .memory_limit
        .is_some_and(|limit| limit < gpu::SMALLEST_BUDGET)
    {
        return config_err!(
            "gpu.memory_limit must be {} MiB or more",
            gpu::SMALLEST_BUDGET >> 20
        );
    }
    if options.max_file_size < 1024 {
        return config_err!(
            "gpu.max_file_size must be 1 KiB or more, and is {} bytes",
            options.max_file_size
        );
    }
    Ok(())
}

fn column_index(key: &PhysicalSortExpr) -> Option<usize> {
    key.expr.downcast_ref::<Column>().map(Column::index)
}

/// The start of `order` that the files' own flat columns can express, by leaf index.
fn sorting_columns(
    order: &[PhysicalSortExpr],
    keys: &[usize],
    in_files: &[usize],
    layout: &Layout,
) -> Option<Vec<SortingColumn>> {
    let is_dropped = |key: &&PhysicalSortExpr| {
        column_index(key).is_some_and(|index| keys.contains(&index) && !in_files.contains(&index))
    };
    let describe = |key: &PhysicalSortExpr| {
        let column = in_files.binary_search(&column_index(key)?).ok()?;
        (!layout.schema.field(column).data_type().is_nested()).then_some(SortingColumn {
            column_idx: layout.columns[column].start as i32,
            descending: key.options.descending,
            nulls_first: key.options.nulls_first,
        })
    };
    let columns: Vec<_> = order
        .iter()
        .filter(|key| !is_dropped(key))
        .map_while(describe)
        .collect();
    (!columns.is_empty()).then_some(columns)
}
