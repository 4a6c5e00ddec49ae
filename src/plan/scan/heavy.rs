//! Reads one file's heavy columns, for ever later rows.

use std::fs::File;
use std::ops::Range;
use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, RecordBatch};
use datafusion::common::{DataFusionError, Result, exec_datafusion_err};
use datafusion::datasource::listing::PartitionedFile;
use datafusion::datasource::physical_plan::FileSource;
use datafusion::datasource::physical_plan::parquet::apply_file_schema_type_coercions;
use futures::TryStreamExt;
use parquet::arrow::arrow_reader::{ArrowReaderMetadata, ArrowReaderOptions, RowSelector};
use parquet::arrow::async_reader::{AsyncFileReader, ParquetRecordBatchStream};
use parquet::arrow::{ParquetRecordBatchStreamBuilder, ProjectionMask};
use parquet::file::metadata::RowGroupMetaData;
use tokio::runtime::Handle;
use tokio::sync::OnceCell;

use super::exec::Report;
use super::file::Scan;
use super::split::{Decoder, Heavy};
use crate::cuda::CudaError;
use crate::engine::cast_exactly;
use crate::engine::gpu::{GpuEngine, Resident};
use crate::pages::{
    ColumnPages, FileBytes, GroupReader, Shape, Unit, only_leaves, unit_cost, vector_items,
};
use crate::sink::{Profile, off_runtime};

/// What each row of a unit takes for its weight, and in a window for its key id and place.
const ROW_COST: usize = 16;
/// In bytes. parquet's reader is as fast on shorter ones.
const SHORTEST_VECTOR: f64 = 32.0;

/// The heavy columns of some rows, which are numbered from the start of the file.
pub struct Piece {
    pub rows: Range<u64>,
    pub columns: Columns,
}

pub enum Columns {
    Device(Resident),
    Host(Vec<ArrayRef>),
}

/// A row group that is being read.
struct Group {
    rows: Range<u64>,
    reader: Reader,
}

enum Reader {
    Device(GroupReader, Arc<GpuEngine>),
    Vectors(GroupReader),
    /// parquet's own, with the number of the stream's next row.
    Stock(Box<ParquetRecordBatchStream<Box<dyn AsyncFileReader>>>, u64),
}

/// A unit, with its rows numbered in their row group, or why it is left to parquet's reader.
type Decoded = Result<(Reader, Piece), String>;

pub struct HeavyReader {
    scan: Arc<Scan>,
    file: PartitionedFile,
    local: OnceCell<Option<Arc<File>>>,
    footer: ArrowReaderMetadata,
    /// Where each row group ends.
    ends: Vec<u64>,
    /// Those that this file holds as the write wants them.
    pub columns: Vec<Heavy>,
    leaves: Vec<(usize, Arc<Shape>)>,
    group: Option<Group>,
}

impl HeavyReader {
    pub async fn open(scan: &Arc<Scan>, file: PartitionedFile) -> Result<Self> {
        let mut options = ArrowReaderOptions::new();
        if let Some(schema) = &file.arrow_schema {
            options = options.with_schema(Arc::clone(schema));
        }
        let mut footer =
            ArrowReaderMetadata::load_async(&mut scan.reader_of(&file)?, options).await?;
        let table = scan.split.source.table_schema().file_schema();
        if let Some(schema) = apply_file_schema_type_coercions(table, footer.schema()) {
            let options = ArrowReaderOptions::new().with_schema(Arc::new(schema));
            footer = ArrowReaderMetadata::try_new(Arc::clone(footer.metadata()), options)?;
        }

        let (only_leaves, mut columns, mut leaves) =
            (only_leaves(footer.parquet_schema()), Vec::new(), Vec::new());
        for column in &scan.split.heavy {
            let leaf_of = |(index, field): (usize, &Arc<_>)| {
                let leaf = only_leaves[index].ok_or("it has several fields there")?;
                let shape = Shape::of(
                    &footer.parquet_schema().column(leaf),
                    field,
                    scan.spec.held.field(column.held),
                )?;
                Ok::<_, String>((leaf, Arc::new(shape)))
            };
            match footer
                .schema()
                .fields()
                .find(&column.name)
                .map_or(Err("it is missing there".into()), leaf_of)
            {
                Ok(leaf) => {
                    columns.push(column.clone());
                    leaves.push(leaf);
                }
                Err(reason) => scan
                    .report
                    .note(&file, format!("'{}': {reason}", column.name)),
            }
        }
        // One that the scan gives once and the query twice must be left out for both, or neither.
        let left_in = scan
            .split
            .heavy
            .iter()
            .filter(|one| !columns.iter().any(|other| other.input == one.input));
        let left_in: Vec<_> = left_in.map(|column| column.scanned).collect();
        let both = columns.into_iter().zip(leaves);
        let (columns, leaves) = both
            .filter(|(column, _)| !left_in.contains(&column.scanned))
            .unzip();

        let groups = footer.metadata().row_groups().iter();
        let ends = groups.scan(0, |end: &mut u64, group| {
            *end = end.saturating_add(group.num_rows().max(0) as u64);
            Some(*end)
        });
        let mut reader = Self {
            scan: Arc::clone(scan),
            file,
            local: OnceCell::new(),
            ends: ends.collect(),
            footer,
            columns,
            leaves,
            group: None,
        };
        if !reader.columns.is_empty() && !reader.is_worth_it() {
            let reason = "its row groups are small, or its lists short";
            scan.report.note(&reader.file, reason.into());
            reader.columns.clear();
        }
        Ok(reader)
    }

    fn is_worth_it(&self) -> bool {
        let (split, groups) = (&self.scan.split, self.footer.metadata().row_groups());
        let row_cost = match split.decoder {
            Decoder::Device => 0.0,
            Decoder::Host => SHORTEST_VECTOR * self.leaves.len() as f64,
        };
        let gain = |group| self.estimate(group).0 as f64 - group.num_rows() as f64 * row_cost;
        groups.iter().map(gain).sum::<f64>().max(0.0)
            >= groups.len() as f64 * split.least_size as f64
    }

    /// Whether no filter drops `row`, and no other reader has its part of the file.
    pub fn is_sure_to_need(&self, row: u64) -> bool {
        let index = self.ends.partition_point(|end| *end <= row);
        let is_ours = |group: &RowGroupMetaData| {
            let first = group.column(0);
            let start = first.dictionary_page_offset();
            let start = start.unwrap_or(first.data_page_offset());
            self.file.range.as_ref().is_none_or(|it| it.contains(start))
        };
        let group = self.footer.metadata().row_groups().get(index);
        self.scan.keeps_every_row && self.file.extensions.is_empty() && group.is_some_and(is_ours)
    }

    pub async fn piece_with(&mut self, row: u64) -> Result<Piece> {
        let index = self.ends.partition_point(|end| *end <= row);
        let mut group = match self.group.take().filter(|group| group.rows.contains(&row)) {
            Some(group) => group,
            None => self.open_group(index, row).await?,
        };
        loop {
            let start = group.rows.start;
            let decoded = match group.reader {
                Reader::Device(reader, engine) => {
                    let decoded = self.decode_on_device(reader, engine, row - start).await?;
                    decoded.inspect_err(|_| self.scan.report.host_row_groups.add(1))
                }
                Reader::Vectors(reader) => self.decode_vectors(reader, row - start).await?,
                Reader::Stock(ref mut stream, ref mut next) => {
                    let batch = stream.try_next().await?.ok_or_else(too_few_rows)?;
                    let rows = *next..*next + batch.num_rows() as u64;
                    *next = rows.end;
                    if rows.contains(&row) {
                        self.group = Some(group);
                        return Ok(Piece {
                            rows,
                            columns: Columns::Host(self.columns_of(&batch)?),
                        });
                    }
                    continue;
                }
            };
            match decoded {
                Ok((reader, Piece { rows, columns })) => {
                    self.group = Some(Group { reader, ..group });
                    let rows = start + rows.start..start + rows.end;
                    return Ok(Piece { rows, columns });
                }
                Err(reason) => {
                    self.scan.report.note(&self.file, reason);
                    group.reader = self.stock_reader(index, start, row)?;
                }
            }
        }
    }

    async fn open_group(&mut self, index: usize, row: u64) -> Result<Group> {
        let end = *self.ends.get(index).ok_or_else(too_few_rows)?;
        let start = index.checked_sub(1).map_or(0, |before| self.ends[before]);
        let (scan, rows) = (Arc::clone(&self.scan), row - start..end - start);
        let (readers, budget) = (scan.readers, scan.feeder.page_budget());
        let reader = if scan.split.decoder == Decoder::Host {
            // The rows that are decoded here also need the windows' memory.
            let cost = unit_cost(readers, budget / 4);
            self.open_pages(index, rows, cost)
                .await?
                .map(Reader::Vectors)
        } else if let Some(engine) = self.device_for(index).await? {
            let cost = engine.pages.unit_cost(readers, budget);
            self.open_pages(index, rows, cost).await?.map(|mut pages| {
                pages.shelf = engine.pages.shelf(cost);
                Reader::Device(pages, engine)
            })
        } else {
            None
        };
        if !matches!(reader, Some(Reader::Device(..))) {
            scan.report.host_row_groups.add(1);
        }
        Ok(Group {
            rows: start..end,
            reader: reader.map_or_else(|| self.stock_reader(index, start, row), Ok)?,
        })
    }

    async fn device_for(&mut self, group: usize) -> Result<Option<Arc<GpuEngine>>> {
        let (weight, profile) = self.estimate(self.footer.metadata().row_group(group));
        // Only a filter can make a large input small.
        let weight = match self.scan.keeps_every_row {
            true => u64::MAX,
            false => weight,
        };
        self.scan.feeder.device_for(weight, profile).await
    }

    async fn open_pages(
        &mut self,
        group: usize,
        rows: Range<u64>,
        cost: usize,
    ) -> Result<Option<GroupReader>> {
        let scan = &self.scan;
        let local = self.local.get_or_try_init(|| scan.local_copy(&self.file));
        let local = local.await?.clone();
        let bytes = FileBytes::new(scan.reader_of(&self.file)?, local, Handle::current());
        let (footer, leaves) = (Arc::clone(self.footer.metadata()), self.leaves.clone());
        let time = scan.report.read_time.clone();
        let open = move || {
            let _timer = time.timer();
            Ok(GroupReader::open(
                &bytes,
                (&footer, group),
                &leaves,
                rows,
                cost,
            ))
        };
        let opened = off_runtime(open).await?;
        Ok(opened
            .map_err(|error| scan.report.note(&self.file, error.to_string()))
            .ok())
    }

    fn estimate(&self, group: &RowGroupMetaData) -> (u64, Profile) {
        let weight_of = |(leaf, shape): &(usize, Arc<Shape>)| {
            let chunk = group.column(*leaf);
            let plain = chunk.num_values() as f64 * shape.plain_size as f64;
            plain.max(chunk.uncompressed_size() as f64).max(1.0)
        };
        let weights: Vec<_> = self.leaves.iter().map(weight_of).collect();
        let stored = self
            .leaves
            .iter()
            .map(|(leaf, _)| group.column(*leaf).compressed_size() as f64);
        (
            weights.iter().sum::<f64>() as u64,
            Profile::of_sizes(&weights, stored.sum()),
        )
    }

    async fn decode_vectors(&mut self, mut reader: GroupReader, row: u64) -> Result<Decoded> {
        let (schema, descr) = (self.footer.schema(), self.footer.parquet_schema());
        let describe = |(column, (leaf, _)): (&Heavy, &(usize, _))| {
            let data_type = schema.field_with_name(&column.name)?.data_type();
            Ok((descr.column(*leaf), data_type.clone()))
        };
        let wanted = self.columns.iter().zip(&self.leaves).map(describe);
        let (wanted, scan) = (wanted.collect::<Result<Vec<_>>>()?, Arc::clone(&self.scan));
        let decode = move || {
            let unit = read_unit(&scan.report, &mut reader, row)?;
            let _held = (
                scan.feeder.charge(unit.host_size()),
                scan.report.decode_time.timer(),
            );
            let to_array = |(pages, (leaf, data_type)): (&ColumnPages, &(_, _))| {
                let items = vector_items(data_type).expect("`Shape::of` has compared the types");
                cast_exactly(&pages.to_vectors(&unit.rows, leaf, items)?, data_type)
            };
            let arrays: Result<_> = unit.columns.iter().zip(&wanted).map(to_array).collect();
            let columns = Columns::Host(arrays.map_err(|error| error.strip_backtrace())?);
            scan.report.vector_pages.add(unit.page_count());
            let rows = unit.rows;
            Ok((Reader::Vectors(reader), Piece { rows, columns }))
        };
        off_runtime(move || Ok(decode())).await
    }

    async fn decode_on_device(
        &mut self,
        mut reader: GroupReader,
        engine: Arc<GpuEngine>,
        row: u64,
    ) -> Result<Decoded> {
        let report = Arc::clone(&self.scan.report);
        let read = move || Ok(read_unit(&report, &mut reader, row).map(|unit| (reader, unit)));
        let (reader, unit) = match off_runtime(read).await? {
            Ok(read) => read,
            Err(reason) => return Ok(Err(reason)),
        };
        let _charge = self.scan.feeder.charge(unit.host_size());
        let Some(room) = engine.pages.reserve(&unit).await else {
            return Ok(Err("its pages are too large for gpu.memory_limit".into()));
        };
        let report = Arc::clone(&self.scan.report);
        let held: Vec<_> = self.columns.iter().map(|column| column.held).collect();
        let decode = move || {
            let _timer = report.decode_time.timer();
            match engine.decode(&unit, &held, room) {
                Ok(Some(resident)) => {
                    report.decoded_pages.add(unit.page_count());
                    let (rows, columns) = (unit.rows, Columns::Device(resident));
                    Ok(Ok((
                        Reader::Device(reader, engine),
                        Piece { rows, columns },
                    )))
                }
                Ok(None) => Ok(Err("an index or the size of a list is out of range".into())),
                Err(error @ CudaError::OutOfMemory { .. }) => Ok(Err(error.to_string())),
                Err(error) => Err(error.into()),
            }
        };
        self.scan.feeder.blocking(decode).await
    }

    /// Reads the row group that begins at `start`, from `row` on.
    fn stock_reader(&self, group: usize, start: u64, row: u64) -> Result<Reader> {
        let leaves = self.leaves.iter().map(|(leaf, _)| *leaf);
        let wanted = [
            RowSelector::skip((row - start) as usize),
            RowSelector::select((self.ends[group] - row) as usize),
        ];
        let stream = ParquetRecordBatchStreamBuilder::new_with_metadata(
            self.scan.reader_of(&self.file)?,
            self.footer.clone(),
        )
        .with_projection(ProjectionMask::leaves(self.footer.parquet_schema(), leaves))
        .with_row_groups(vec![group])
        .with_row_selection(wanted.to_vec().into())
        .with_batch_size(self.scan.context.session_config().batch_size())
        .build()?;
        Ok(Reader::Stock(Box::new(stream), row))
    }

    fn columns_of(&self, batch: &RecordBatch) -> Result<Vec<ArrayRef>> {
        let column = |column: &Heavy| {
            Ok(Arc::clone(
                batch.column(batch.schema_ref().index_of(&column.name)?),
            ))
        };
        self.columns.iter().map(column).collect()
    }
}

fn read_unit(report: &Report, reader: &mut GroupReader, row: u64) -> Result<Unit, String> {
    let _timer = report.read_time.timer();
    reader
        .unit_at(row, ROW_COST)
        .map_err(|error| error.to_string())
}

fn too_few_rows() -> DataFusionError {
    exec_datafusion_err!("its columns differ in their number of rows")
}
