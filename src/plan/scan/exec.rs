//! The plan node that reads, and the rule that puts it under a write.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode, TreeNodeRecursion};
use datafusion::common::{Result, internal_err};
use datafusion::datasource::listing::PartitionedFile;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::metrics::{
    Count, ExecutionPlanMetricsSet, MetricBuilder, MetricType, MetricsSet, Time,
};
use datafusion::physical_plan::{DisplayAs, DisplayFormatType, ExecutionPlan, PlanProperties};
use parking_lot::Mutex;

use super::split::{Decoder, Split};
use crate::plan::GpuWriteExec;
use crate::sink::{Feeder, InputStream, WriteSpec};

/// Runs after DataFusion's rules, which have then settled what the scan reads and prunes.
#[derive(Debug)]
pub struct ScanOnGpu;

impl PhysicalOptimizerRule for ScanOnGpu {
    fn optimize(
        &self,
        plan: Arc<dyn ExecutionPlan>,
        _: &ConfigOptions,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        plan.transform_down(|node| {
            Ok(match node.downcast_ref::<GpuWriteExec>() {
                Some(write) => Transformed::yes(Arc::new(write.clone().with_best_scan())),
                None => Transformed::no(node),
            })
        })
        .data()
    }

    fn name(&self) -> &str {
        "ScanOnGpu"
    }

    fn schema_check(&self) -> bool {
        true
    }
}

/// Reads Parquet files for the [`GpuWriteExec`] above it, and decodes their pages on the device.
/// Where the device takes none, it decodes lists of numbers on the host.
///
/// Its input is DataFusion's plan for the same rows. The write runs that plan on the columns that
/// expressions and keys need, and takes the others from their decoder. Executed by anything else,
/// the node gives its input's rows.
#[derive(Debug)]
pub struct GpuScanExec {
    input: Arc<dyn ExecutionPlan>,
    spec: Arc<WriteSpec>,
    split: Arc<Split>,
    report: Arc<Report>,
}

/// What EXPLAIN ANALYZE shows.
#[derive(Debug)]
pub struct Report {
    set: ExecutionPlanMetricsSet,
    pub decoded_pages: Count,
    /// Pages of lists of numbers that the host decoded without parquet's reader.
    pub vector_pages: Count,
    pub host_row_groups: Count,
    pub read_time: Time,
    pub decode_time: Time,
    /// Why parquet's reader decoded a heavy column, each with the first file of its kind.
    notes: Mutex<BTreeMap<String, String>>,
}

impl Report {
    const MOST_NOTES: usize = 8;

    fn new() -> Self {
        let set = ExecutionPlanMetricsSet::new();
        let metric = || MetricBuilder::new(&set).with_type(MetricType::Summary);
        Self {
            decoded_pages: metric().global_counter("decoded_pages"),
            vector_pages: metric().global_counter("vector_pages"),
            host_row_groups: metric().global_counter("host_row_groups"),
            read_time: metric().subset_time("read_time", 0),
            decode_time: metric().subset_time("decode_time", 0),
            notes: Mutex::default(),
            set,
        }
    }

    pub fn note(&self, file: &PartitionedFile, reason: String) {
        let mut notes = self.notes.lock();
        if notes.len() < Self::MOST_NOTES {
            notes
                .entry(reason)
                .or_insert_with(|| file.object_meta.location.to_string());
        }
    }
}

impl GpuScanExec {
    pub(in crate::plan) fn stored_size(&self) -> u64 {
        self.split.stored_size()
    }

    /// Fails where DataFusion's scan is the faster.
    pub(in crate::plan) fn check_sizes(&self) -> Result<(), String> {
        self.split.check_sizes()
    }

    pub(in crate::plan) fn new(
        input: &Arc<dyn ExecutionPlan>,
        spec: &Arc<WriteSpec>,
        decoder: Decoder,
    ) -> Result<Self, String> {
        Ok(Self {
            split: Arc::new(Split::new(input, spec, decoder)?),
            input: Arc::clone(input),
            spec: Arc::clone(spec),
            report: Arc::new(Report::new()),
        })
    }

    /// Whether it was planned for this very write.
    pub(in crate::plan) fn serves(&self, spec: &Arc<WriteSpec>) -> bool {
        Arc::ptr_eq(&self.spec, spec)
    }

    pub(in crate::plan) fn inputs(
        &self,
        feeder: &Arc<Feeder>,
        context: &Arc<TaskContext>,
    ) -> Result<Vec<InputStream>> {
        super::file::start(&self.split, &self.spec, &self.report, feeder, context)
    }
}

impl DisplayAs for GpuScanExec {
    fn fmt_as(&self, format: DisplayFormatType, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Split { heavy, light, .. } = &*self.split;
        let heavy: Vec<_> = heavy.iter().map(|column| column.name.clone()).collect();
        let light = light.iter().map(|(name, why)| format!("{name} ({why})"));
        let notes = self.report.notes.lock();
        let notes = notes.iter().map(|(why, file)| format!("{file} ({why})"));
        let lists = match self.split.decoder {
            Decoder::Device => vec![
                ("gpu_columns", heavy),
                ("cpu_columns", light.collect()),
                ("cpu_in_files", notes.collect()),
            ],
            Decoder::Host => vec![("vectors", heavy), ("stock_in_files", notes.collect())],
        };
        let lists = lists.iter().filter(|(_, items)| !items.is_empty());
        let lists: Vec<_> = lists
            .map(|(name, items)| format!("{name}=[{}]", items.join(", ")))
            .collect();
        match format {
            DisplayFormatType::TreeRender => write!(f, "{}", lists.join("\n")),
            _ => write!(f, "GpuScanExec: {}", lists.join(", ")),
        }
    }
}

impl ExecutionPlan for GpuScanExec {
    fn name(&self) -> &str {
        "GpuScanExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        self.input.properties()
    }

    fn maintains_input_order(&self) -> Vec<bool> {
        vec![true]
    }

    fn benefits_from_input_partitioning(&self) -> Vec<bool> {
        vec![false]
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
        vec![&self.input]
    }

    fn with_new_children(
        self: Arc<Self>,
        children: Vec<Arc<dyn ExecutionPlan>>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let [input] = &children[..] else {
            return internal_err!("GpuScanExec has one input");
        };
        Ok(Self::new(input, &self.spec, self.split.decoder)
            .map_or_else(|_| Arc::clone(input), |scan| Arc::new(scan) as _))
    }

    fn apply_expressions(
        &self,
        _: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }

    fn execute(
        &self,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        self.input.execute(partition, context)
    }

    fn metrics(&self) -> Option<MetricsSet> {
        Some(self.report.set.clone_inner())
    }
}
