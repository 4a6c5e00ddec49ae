//! Finds the columns that go from a Parquet scan to the written files untouched.

use std::collections::BTreeSet;
use std::sync::Arc;

use datafusion::common::human_readable_size;
use datafusion::datasource::listing::PartitionedFile;
use datafusion::datasource::physical_plan::{FileGroup, FileScanConfig, FileSource, ParquetSource};
use datafusion::datasource::source::DataSourceExec;
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_expr::utils::collect_columns;
use datafusion::physical_plan::coop::CooperativeExec;
use datafusion::physical_plan::filter::FilterExec;
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::repartition::RepartitionExec;
use datafusion::physical_plan::{ExecutionPlan, ExecutionPlanProperties, Partitioning};

use crate::options::Engine;
use crate::pages::{has_same_values, is_decodable, vector_items};
use crate::sink::WriteSpec;

/// Of `gpu.min_input_size`, for `Split::least_size`.
const LEAST_SHARE: u64 = 1024;

/// Who takes the heavy columns' pages. The host takes only lists of numbers, since parquet's own
/// reader is as fast on the rest.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Decoder {
    Device,
    Host,
}

/// What an operator between the scan and the write does to each batch.
#[derive(Debug)]
pub enum Stage {
    Filter(Arc<dyn PhysicalExpr>),
    Project(Vec<Arc<dyn PhysicalExpr>>),
}

/// A column that nothing looks at on its way.
#[derive(Clone, Debug)]
pub struct Heavy {
    /// In the files that are read.
    pub name: String,
    /// Its place in the scan's output, the write's input, and the rows that windows hold.
    pub scanned: usize,
    pub input: usize,
    pub held: usize,
}

#[derive(Debug)]
pub struct Split {
    pub decoder: Decoder,
    /// Files and row groups of fewer bytes do not repay the calls that each takes here.
    pub least_size: u64,
    pub config: FileScanConfig,
    pub source: ParquetSource,
    /// From the scan upwards.
    pub stages: Vec<Stage>,
    pub heavy: Vec<Heavy>,
    /// The other written columns, each with what keeps it on the host.
    pub light: Vec<(String, &'static str)>,
}

fn as_parquet_scan(plan: &dyn ExecutionPlan) -> Option<(&FileScanConfig, &ParquetSource)> {
    plan.downcast_ref::<DataSourceExec>()?
        .downcast_to_file_source()
}

pub fn reads_parquet(plan: &Arc<dyn ExecutionPlan>) -> bool {
    as_parquet_scan(&**plan).is_some() || plan.children().into_iter().any(reads_parquet)
}

impl Split {
    /// An error says why the stock scan stays.
    pub fn new(
        mut plan: &Arc<dyn ExecutionPlan>,
        spec: &WriteSpec,
        decoder: Decoder,
    ) -> Result<Self, String> {
        let (output, mut stages) = (plan.schema(), Vec::new());
        let (config, source) = loop {
            if plan.fetch().is_some() {
                return Err("the query has a LIMIT".into());
            } else if let Some(scan) = as_parquet_scan(&**plan) {
                break scan;
            } else if let Some(projection) = plan.downcast_ref::<ProjectionExec>() {
                let columns = projection
                    .expr()
                    .iter()
                    .map(|column| Arc::clone(&column.expr));
                stages.push(Stage::Project(columns.collect()));
            } else if let Some(filter) = plan.downcast_ref::<FilterExec>() {
                let schema = filter.input().schema();
                let column =
                    |index: &usize| Arc::new(Column::new(schema.field(*index).name(), *index)) as _;
                let kept = filter.projection().as_ref();
                stages.extend(kept.map(|kept| Stage::Project(kept.iter().map(column).collect())));
                stages.push(Stage::Filter(Arc::clone(filter.predicate())));
            } else if !only_schedules(plan) {
                return Err(format!(
                    "{} stands between the scan and the write",
                    plan.name()
                ));
            }
            plan = plan.children()[0];
        };
        stages.reverse();
        check_scan(config, source, spec, decoder)?;

        let (origins, mut looked_at) = trace(source, &stages);
        let by_sink = spec.looked_at().into_iter();
        looked_at.extend(by_sink.filter_map(|input| Some(origins[input]?.in_table)));

        let (mut heavy, mut light) = (Vec::new(), Vec::new());
        let table = source.table_schema().file_schema();
        for (held, (input, field)) in spec.file_columns.iter().zip(spec.held.fields()).enumerate() {
            let fits = has_same_values(output.field(*input).data_type(), field.data_type());
            let reason = match origins[*input] {
                None => "computed",
                Some(origin) if origin.in_table >= table.fields().len() => "not in the files",
                Some(origin) if looked_at.contains(&origin.in_table) => "in an expression or a key",
                Some(_) if !fits || !is_decodable(field.data_type()) => {
                    "no kernel decodes its type"
                }
                Some(_)
                    if decoder == Decoder::Host && vector_items(field.data_type()).is_none() =>
                {
                    "no list of numbers"
                }
                Some(Origin { in_table, scanned }) => {
                    let name = table.field(in_table).name().clone();
                    heavy.push(Heavy {
                        name,
                        scanned,
                        input: *input,
                        held,
                    });
                    continue;
                }
            };
            light.push((field.name().clone(), reason));
        }
        if let ([], [(name, reason), ..]) = (&heavy[..], &light[..]) {
            return Err(format!("every column needs the host; '{name}': {reason}"));
        }
        let (config, source) = (config.clone(), source.clone());
        let least_size = match spec.options.engine {
            Engine::Gpu => 0,
            _ => spec.options.min_input_size as u64 / LEAST_SHARE,
        };
        Ok(Self {
            decoder,
            least_size,
            config,
            source,
            stages,
            heavy,
            light,
        })
    }

    fn files(&self) -> impl Iterator<Item = &PartitionedFile> {
        self.config.file_groups.iter().flat_map(FileGroup::iter)
    }

    pub fn stored_size(&self) -> u64 {
        self.files().map(PartitionedFile::effective_size).sum()
    }

    /// Fails if the files are small on average.
    pub fn check_sizes(&self) -> Result<(), String> {
        let total: u64 = self.files().map(|file| file.object_meta.size).sum();
        match total < self.files().count() as u64 * self.least_size {
            true => Err(format!(
                "the files average under {}",
                human_readable_size(self.least_size as usize)
            )),
            false => Ok(()),
        }
    }

    /// Whether every row of every file is written.
    pub fn keeps_every_row(&self) -> bool {
        self.source.filter().is_none()
            && !self
                .stages
                .iter()
                .any(|stage| matches!(stage, Stage::Filter(_)))
    }
}

fn only_schedules(plan: &Arc<dyn ExecutionPlan>) -> bool {
    let deals_out = matches!(plan.output_partitioning(), Partitioning::RoundRobinBatch(_));
    plan.is::<CooperativeExec>() || plan.is::<RepartitionExec>() && deals_out
}

fn check_scan(
    config: &FileScanConfig,
    source: &ParquetSource,
    spec: &WriteSpec,
    decoder: Decoder,
) -> Result<(), String> {
    let crypto = &source.table_parquet_options().crypto;
    if !spec.options.scan {
        Err("gpu.scan is off".into())
    } else if decoder == Decoder::Device && spec.devices().len() > 1 {
        Err("rows go to several devices by their keys".into())
    } else if config.expr_adapter_factory.is_some() {
        Err("the table adapts its files in a way of its own".into())
    } else if crypto.file_decryption.is_some() || crypto.factory_id.is_some() {
        Err("the files are encrypted".into())
    } else {
        Ok(())
    }
}

#[derive(Clone, Copy)]
struct Origin {
    in_table: usize,
    scanned: usize,
}

fn columns_of(expr: &Arc<dyn PhysicalExpr>) -> impl Iterator<Item = usize> + use<> {
    collect_columns(expr)
        .into_iter()
        .map(|column| column.index())
}

/// Where each of the last stage's columns comes from unchanged, and the table's columns that any
/// expression looks at.
fn trace(source: &ParquetSource, stages: &[Stage]) -> (Vec<Option<Origin>>, BTreeSet<usize>) {
    let mut looked_at = BTreeSet::from_iter(source.filter().iter().flat_map(columns_of));
    let mut origins = Vec::new();
    for (scanned, column) in source
        .projection()
        .into_iter()
        .flat_map(|all| all.iter())
        .enumerate()
    {
        let plain = column.expr.downcast_ref::<Column>();
        origins.push(plain.map(|plain| Origin {
            in_table: plain.index(),
            scanned,
        }));
        if plain.is_none() {
            looked_at.extend(columns_of(&column.expr));
        }
    }
    for stage in stages {
        let mut look_at = |expr| {
            looked_at.extend(columns_of(expr).filter_map(|column| Some(origins[column]?.in_table)));
        };
        match stage {
            Stage::Filter(predicate) => look_at(predicate),
            Stage::Project(columns) => {
                let plain =
                    |expr: &Arc<dyn PhysicalExpr>| expr.downcast_ref::<Column>().map(Column::index);
                columns
                    .iter()
                    .filter(|expr| plain(expr).is_none())
                    .for_each(look_at);
                origins = columns.iter().map(|expr| origins[plain(expr)?]).collect();
            }
        }
    }
    (origins, looked_at)
}
