//! Hands out the files, and joins each one's light and heavy columns by row number.

use std::collections::VecDeque;
use std::fs::File;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, RecordBatch, UInt32Array};
use datafusion::arrow::compute::take;
use datafusion::common::{DataFusionError, Result, exec_err, internal_err};
use datafusion::datasource::listing::PartitionedFile;
use datafusion::datasource::physical_plan::parquet::DefaultParquetFileReaderFactory;
use datafusion::datasource::physical_plan::{FileScanConfig, FileSource, ParquetFileReaderFactory};
use datafusion::execution::object_store::ObjectStoreUrl;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_optimizer::pruning::FilePruner;
use datafusion::physical_plan::metrics::Count;
use futures::{StreamExt, TryStreamExt, stream};
use object_store::ObjectMeta;
use parking_lot::Mutex;
use parquet::arrow::async_reader::AsyncFileReader;

use super::ahead::Pieces;
use super::exec::Report;
use super::heavy::{Columns, HeavyReader, Piece};
use super::light::{self, row_numbers};
use super::split::{Decoder, Split};
use crate::pages::local;
use crate::plan::culprit::{READING, file_name};
use crate::sink::{Feeder, Input, InputStream, WriteSpec, off_runtime};

/// One run of a scan.
pub struct Scan {
    pub split: Arc<Split>,
    pub spec: Arc<WriteSpec>,
    pub report: Arc<Report>,
    pub feeder: Arc<Feeder>,
    pub context: Arc<TaskContext>,
    pub readers: usize,
    pub keeps_every_row: bool,
    /// The stock scan without its files.
    template: FileScanConfig,
    factory: Arc<dyn ParquetFileReaderFactory>,
    files: Mutex<VecDeque<PartitionedFile>>,
}

/// As many streams as the stock scan has partitions. Each takes the next file when it is free.
pub fn start(
    split: &Arc<Split>,
    spec: &Arc<WriteSpec>,
    report: &Arc<Report>,
    feeder: &Arc<Feeder>,
    context: &Arc<TaskContext>,
) -> Result<Vec<InputStream>> {
    let mut template = split.config.clone();
    let groups = std::mem::take(&mut template.file_groups);
    (template.output_ordering, template.output_partitioning) = (Vec::new(), None);
    let store = context
        .runtime_env()
        .object_store(&template.object_store_url)?;
    let factory = split.source.parquet_file_reader_factory().cloned();
    let scan = Arc::new(Scan {
        split: Arc::clone(split),
        spec: Arc::clone(spec),
        report: Arc::clone(report),
        feeder: Arc::clone(feeder),
        context: Arc::clone(context),
        readers: groups.len(),
        keeps_every_row: split.keeps_every_row(),
        template,
        factory: factory.unwrap_or_else(|| Arc::new(DefaultParquetFileReaderFactory::new(store))),
        files: Mutex::new(
            groups
                .into_iter()
                .flat_map(|group| group.into_inner())
                .collect(),
        ),
    });
    if split.decoder == Decoder::Device {
        feeder.expect_pages();
    }
    let reader = |_| {
        let (queue, scan) = (Arc::clone(&scan), Arc::clone(&scan));
        let files = stream::iter(std::iter::from_fn(move || queue.files.lock().pop_front()));
        files
            .flat_map(move |file| read_file(Arc::clone(&scan), file))
            .boxed()
    };
    Ok((0..scan.readers).map(reader).collect())
}

impl Scan {
    pub fn reader_of(&self, file: &PartitionedFile) -> Result<Box<dyn AsyncFileReader>> {
        let metrics = self.split.source.metrics();
        Ok(self
            .factory
            .create_reader(0, file.clone(), file.metadata_size_hint, metrics)?)
    }

    /// The file itself, if it is local. A user's reader may give other bytes than the store has,
    /// so the two must end alike.
    pub async fn local_copy(&self, file: &PartitionedFile) -> Result<Option<Arc<File>>> {
        const COMPARED: u64 = 4096;
        let (url, ObjectMeta { location, size, .. }) =
            (&self.template.object_store_url, &file.object_meta);
        if *url != ObjectStoreUrl::local_filesystem() {
            return Ok(None);
        }
        let store = self.context.runtime_env().object_store(url)?;
        let Some(copy) = local::open(&*store, location, *size).await else {
            return Ok(None);
        };
        let end = size.saturating_sub(COMPARED)..*size;
        let given = self.reader_of(file)?.get_bytes(end.clone()).await?;
        off_runtime(move || Ok((local::read(&copy, &end)? == given).then_some(copy))).await
    }

    /// Whether the stock scan will skip the file by its statistics, without a look at its footer.
    fn is_pruned(&self, file: &PartitionedFile) -> bool {
        let schema = self.split.source.table_schema().file_schema();
        let pruner = |predicate| FilePruner::try_new(predicate, schema, file, Count::new());
        let pruner = self.split.source.filter().and_then(pruner);
        pruner.is_some_and(|mut pruner| pruner.should_prune().unwrap_or(false))
    }
}

fn read_file(scan: Arc<Scan>, file: PartitionedFile) -> InputStream {
    let name = file_name(&scan.template.object_store_url, &file.object_meta);
    let opened = stream::once(FileScan::open(scan, file));
    let inputs = opened.map_ok(|file| {
        stream::try_unfold(file, |mut file| async move {
            Ok::<_, DataFusionError>(file.next().await?.map(|input| (input, file)))
        })
    });
    // parquet asserts some of what a damaged file can contradict.
    AssertUnwindSafe(inputs.try_flatten())
        .catch_unwind()
        .map(|input| input.unwrap_or_else(|_| exec_err!("the file is damaged")))
        .map_err(move |error| error.context(format!("{READING}{name}")))
        .boxed()
}

struct FileScan {
    scan: Arc<Scan>,
    light: SendableRecordBatchStream,
    /// Light rows beyond the piece that their batch began in.
    rest: Option<RecordBatch>,
    heavy: Option<Pieces>,
    piece: Option<Piece>,
    next_row: u64,
}

impl FileScan {
    async fn open(scan: Arc<Scan>, file: PartitionedFile) -> Result<Self> {
        let heavy = match scan.is_pruned(&file) {
            true => None,
            false => Some(HeavyReader::open(&scan, file.clone()).await?),
        };
        let heavy = heavy.filter(|heavy| !heavy.columns.is_empty());
        let left_out = heavy.as_ref().map_or(&[][..], |heavy| &heavy.columns);
        let light = light::scan_of(&scan.split, &scan.template, file, left_out, &scan.context)?;
        let light = light.open(0, Arc::clone(&scan.context))?;
        Ok(Self {
            scan,
            light,
            rest: None,
            heavy: heavy.map(Pieces::new),
            piece: None,
            next_row: 0,
        })
    }

    async fn next_light(&mut self) -> Result<Option<RecordBatch>> {
        if let Some(rest) = self.rest.take().filter(|rest| rest.num_rows() > 0) {
            return Ok(Some(rest));
        }
        while let Some(batch) = self.light.try_next().await? {
            let batch = light::apply(&self.scan.split.stages, batch)?;
            if batch.num_rows() > 0 {
                return Ok(Some(batch));
            }
        }
        Ok(None)
    }

    async fn next(&mut self) -> Result<Option<Input>> {
        let Some(mut light) = self.next_light().await? else {
            return Ok(None);
        };
        let Some(heavy) = &mut self.heavy else {
            light.remove_column(light.num_columns() - 1);
            return Ok(Some(light.into()));
        };
        let numbers = row_numbers(&light);
        let first = numbers[0] as u64;
        if first < self.next_row || !numbers.is_sorted_by(|one, next| one < next) {
            return internal_err!("the scan gave rows out of their order");
        }
        // The last piece goes first, as the next may need its room.
        let mut piece = match self
            .piece
            .take()
            .filter(|piece| piece.rows.contains(&first))
        {
            Some(piece) => piece,
            None => heavy.with(first).await?,
        };
        let count = numbers.partition_point(|number| (*number as u64) < piece.rows.end);
        let picks: Vec<_> = numbers[..count]
            .iter()
            .map(|number| (*number as u64 - piece.rows.start) as u32)
            .collect();
        self.next_row = numbers[count - 1] as u64 + 1;
        self.rest = Some(light.slice(count, light.num_rows() - count));

        let mut columns = light.slice(0, count).columns()[..light.num_columns() - 1].to_vec();
        let mut resident = None;
        match &mut piece.columns {
            Columns::Device(all) => resident = Some(all.pick(picks)),
            Columns::Host(all) => {
                let picks = UInt32Array::from(picks);
                for (column, values) in heavy.columns.iter().zip(all) {
                    columns[column.input] = pick(values, &picks, self.scan.keeps_every_row)?;
                }
            }
        }
        self.piece = Some(piece).filter(|piece| self.next_row < piece.rows.end);
        Input::of_columns(columns, resident).map(Some)
    }
}

/// `picks` ascend. A slice keeps all of `values` in memory, so a few rows are copied, unless the
/// others are written too.
fn pick(values: &ArrayRef, picks: &UInt32Array, keeps_every_row: bool) -> Result<ArrayRef> {
    let (first, count) = (picks.value(0) as usize, picks.len());
    let are_neighbours = picks.value(count - 1) as usize == first + count - 1;
    match are_neighbours && (keeps_every_row || 2 * count >= values.len()) {
        true => Ok(values.slice(first, count)),
        false => Ok(take(values, picks, None)?),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_few_rows_that_a_filter_leaves_do_not_keep_the_others_in_memory() {
        let values: ArrayRef = Arc::new(UInt32Array::from_iter_values(0..10_000));
        let picks = UInt32Array::from_iter_values(500..600);
        for (keeps_every_row, size) in [(false, 400), (true, 40_000)] {
            let picked = pick(&values, &picks, keeps_every_row).unwrap();
            assert_eq!(picked.as_ref(), &picks);
            assert_eq!(picked.get_buffer_memory_size(), size);
        }
    }
}
