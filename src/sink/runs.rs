//! ORDER BY over more rows than a window holds.
//!
//! Each full window is sorted and kept as a run: small Parquet files, in memory or on disk, that
//! the engine encodes like any others. The merge then reads back, from all runs, the rows between
//! two boundaries, as many as fit a window. So the engine does all the sorting, and no row is
//! compared on its own.

use std::collections::{HashSet, VecDeque};
use std::sync::Arc;

use datafusion::arrow::array::{AsArray, BinaryArray};
use datafusion::arrow::datatypes::{Schema, SchemaRef};
use datafusion::common::config::TableParquetOptions;
use datafusion::common::runtime::SpawnedTask;
use datafusion::common::{Result, internal_datafusion_err, internal_err};
use futures::{StreamExt, stream};
use parking_lot::Mutex;
use parquet::arrow::arrow_reader::{ArrowReaderOptions, ParquetRecordBatchReaderBuilder};

use super::Shared;
use super::windows::{Windows, prepare};
use crate::engine::{CORES, CutLimits, Engine, Rows};
use crate::format::{Bounds, FileBuilder, Layout, RowGroup};
use crate::memory::Charge;
use crate::store::{Held, Holder};

/// A window of the merge may take in one piece too many of each run, so pieces are small.
const PIECES_PER_RUN: u64 = 1024;
/// More, and those extra pieces alone would fill a window.
pub const MOST_RUNS: u32 = 400;
const SMALLEST_PIECE: u64 = 8 << 10;

/// Sorted rows of one key, from one run.
pub struct RunPiece {
    key: usize,
    run: u32,
    first_row: u64,
    rows: u64,
    weight: u64,
    last_sort_key: Vec<u8>,
    file: Box<dyn Held>,
    _charge: Charge,
}

impl RunPiece {
    /// The order of last rows. Ties go to the earlier run, which keeps the sort stable.
    fn rank(&self) -> (usize, &[u8], u32, u64) {
        (self.key, &self.last_sort_key, self.run, self.first_row)
    }

    /// How many of this piece's rows come no later than the last row of `boundary`.
    fn rows_through(&self, sort_keys: &BinaryArray, boundary: &Self) -> usize {
        if self.rank() <= boundary.rank() {
            return self.rows as usize;
        }
        if self.key != boundary.key || self.run == boundary.run {
            return 0;
        }
        let keys = sort_keys.iter().flatten();
        keys.take_while(|key| (*key, self.run) < (&boundary.last_sort_key[..], boundary.run))
            .count()
    }
}

pub struct Runs {
    layout: Layout,
    pieces: Mutex<Vec<RunPiece>>,
}

/// The held columns under names that cannot clash.
fn run_schema(held: &Schema) -> SchemaRef {
    let numbered = held
        .fields()
        .iter()
        .enumerate()
        .map(|(index, field)| field.as_ref().clone().with_name(index.to_string()));
    Arc::new(Schema::new(numbered.collect::<Vec<_>>()))
}

impl Runs {
    pub fn new(held: &Schema) -> Result<Self> {
        let mut options = TableParquetOptions::default();
        options.global.compression = Some("lz4_raw".into());
        options.global.skip_arrow_metadata = true;
        options.global.statistics_enabled = Some("none".into());
        options.global.statistics_truncate_length = None;
        // The greatest sort key of a piece is that of its last row.
        let sort_keys = options
            .column_specific_options
            .entry((held.fields().len() - 1).to_string())
            .or_default();
        sort_keys.statistics_enabled = Some("chunk".into());
        Ok(Self {
            layout: Layout::new(run_schema(held), &options, false, &[])?,
            pieces: Mutex::default(),
        })
    }

    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    pub fn part_limits(run_weight: u64, slice_weight: u64) -> CutLimits {
        CutLimits {
            rows: u32::MAX,
            weight: (run_weight / PIECES_PER_RUN)
                .max(SMALLEST_PIECE)
                .min(slice_weight),
        }
    }

    pub(super) fn keep(
        &self,
        shared: &Shared,
        (key, run, first_row): (usize, u32, u64),
        weight: u64,
        group: RowGroup,
    ) -> Result<()> {
        let Some(Bounds::Known { max, .. }) = group.chunks.last().map(|chunk| &chunk.meta.bounds)
        else {
            return internal_err!("a sorted run has no bounds");
        };
        let (last_sort_key, rows) = (max.bytes.clone(), group.rows);
        let mut file = FileBuilder::default();
        file.add(group)?;
        file.finish(&self.layout)?;
        let _charge = shared
            .memory
            .charge(2 * size_of::<RunPiece>() + last_sort_key.len());
        let file = shared.pending.hold(&file.output)?;
        self.pieces.lock().push(RunPiece {
            key,
            run,
            first_row,
            rows,
            weight,
            last_sort_key,
            file,
            _charge,
        });
        Ok(())
    }

    pub fn take(&self) -> Vec<RunPiece> {
        std::mem::take(&mut self.pieces.lock())
    }
}

pub struct Merge {
    schema: SchemaRef,
    /// By rank.
    pieces: VecDeque<Arc<RunPiece>>,
    runs: usize,
    window_weight: u64,
    pieces_at_once: usize,
    /// The piece whose last row ended the window before.
    boundary: Option<Arc<RunPiece>>,
}

impl Merge {
    pub(super) fn new(
        shared: &Shared,
        mut pieces: Vec<RunPiece>,
        runs: u32,
        run_weight: u64,
    ) -> Self {
        pieces.sort_unstable_by(|a, b| a.rank().cmp(&b.rank()));
        let piece_weight = Runs::part_limits(run_weight, u64::MAX).weight;
        Self {
            schema: run_schema(&shared.spec.held),
            pieces: pieces.into_iter().map(Arc::new).collect(),
            runs: runs as usize,
            // Two of these fit the budgets, so one is read while the other is encoded.
            window_weight: (run_weight / 2)
                .saturating_sub(u64::from(runs) * piece_weight)
                .max(run_weight / 16),
            pieces_at_once: (shared.memory.for_output() / piece_weight as usize)
                .clamp(1, 4 * CORES.current_num_threads()),
            boundary: None,
        }
    }

    /// Pushes the rows up to the next boundary, or returns false when none are left.
    pub async fn push_next_window<E: Engine>(
        &mut self,
        windows: &Windows<E>,
        engine: &Arc<E>,
    ) -> Result<bool> {
        let (mut pieces, mut weight) = (Vec::new(), 0);
        while let Some(piece) = self
            .pieces
            .pop_front_if(|piece| weight == 0 || weight + piece.weight <= self.window_weight)
        {
            weight += piece.weight;
            pieces.push(piece);
        }
        let Some(end) = pieces.last().cloned() else {
            return Ok(false);
        };
        let start = self.boundary.replace(Arc::clone(&end));

        // The next piece of each other run may begin before the boundary.
        let mut seen = HashSet::from([end.run]);
        let same_key = self.pieces.iter().take_while(|piece| piece.key == end.key);
        pieces.extend(
            same_key
                .filter(|piece| seen.insert(piece.run))
                .take(self.runs - 1)
                .cloned(),
        );
        pieces.sort_unstable_by_key(|piece| (piece.run, piece.key, piece.first_row));

        let reads = pieces.into_iter().map(|piece| {
            let (schema, start, end) = (Arc::clone(&self.schema), start.clone(), Arc::clone(&end));
            let engine = Arc::clone(engine);
            // Pieces enter the window one by one, so all that can be done before is done here.
            move || -> Result<Vec<_>> {
                let rows = read_between(schema, &piece, start.as_deref(), &end)?;
                let rows = rows.into_iter();
                rows.flat_map(|rows| prepare(&*engine, rows)).collect()
            }
        });
        let reads: Vec<_> = reads.collect();
        let mut reads = stream::iter(reads)
            .map(SpawnedTask::spawn_blocking)
            .buffered(self.pieces_at_once);
        while let Some(read) = reads.next().await {
            for rows in read.map_err(|error| internal_datafusion_err!("{error}"))?? {
                windows.admit(rows, Default::default()).await?;
            }
        }
        Ok(true)
    }
}

fn read_between(
    schema: SchemaRef,
    piece: &RunPiece,
    start: Option<&RunPiece>,
    end: &RunPiece,
) -> Result<Option<Rows>> {
    let options = ArrowReaderOptions::new().with_schema(schema);
    let reader =
        ParquetRecordBatchReaderBuilder::try_new_with_options(piece.file.load()?, options)?;
    let batch = reader.with_batch_size(piece.rows as usize).build()?.next();
    let batch =
        batch.ok_or_else(|| internal_datafusion_err!("a sorted run has an empty piece"))??;
    let sort_keys = batch.column(batch.num_columns() - 1).as_binary();
    let first = start.map_or(0, |start| piece.rows_through(sort_keys, start));
    let count = piece.rows_through(sort_keys, end) - first;
    Ok((count > 0).then(|| {
        Rows::new(
            batch.slice(first, count).columns().to_vec(),
            true,
            vec![piece.key as u32; count],
        )
    }))
}
