//! The GPU engine.
//!
//! ```text
//! stage    Arrow buffers go to the device as they are, through a ring of pinned buffers
//! order    a radix sort of row ids
//! encode   for each leaf of a slice: shred (levels, values), bounds, dictionary, pages
//!          then for all leaves at once: compress, pack, download
//! ```
//!
//! Several slices are encoded at once, each on a lane of its own, so that one's waits for the
//! host are filled by the others' kernels.

mod bounds;
mod card;
mod columns;
mod compress;
mod dictionary;
mod leaf;
mod order;
mod pack;
mod pages;
mod resident;
mod shred;
mod slice;
mod stage;
mod streams;

use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use datafusion::arrow::array::BinaryArray;
use datafusion::arrow::datatypes::Schema;
use datafusion::common::{DataFusionError, Result};
use parking_lot::Mutex;

use super::{Appetite, CutLimits, Engine, Footprint, PATIENCE, Part, RETRY_INTERVAL, Rows};
use crate::cuda::{self, Arena, CudaError, Device, Lane, PinnedPool};
use crate::format::{Layout, RowGroup};
use crate::memory::HostMemory;
use crate::metrics::Metrics;
use card::SharedCard;
use columns::Columns;
pub use columns::host_reasons;
use order::Window;
use pages::PageIntake;
pub use resident::Resident;
pub use slice::needs_host as compresses_on_host;
use stage::{Batch, Stager};

/// The least device memory that a write can work in.
pub const SMALLEST_BUDGET: usize = 16 << 20;
const FEWEST_LANES: usize = 4;
/// Scratch for each byte of a slice's weight: its values, their compressed form, and that packed.
const SCRATCH_PER_WEIGHT: usize = 4;
/// The sort's two pairs of buffers and its result, and the running sum of weights.
const ORDER_BYTES_PER_ROW: usize = 28;

impl From<CudaError> for DataFusionError {
    fn from(error: CudaError) -> Self {
        match error {
            CudaError::OutOfMemory { .. } => Self::ResourcesExhausted(format!(
                "{error}; free some, raise gpu.memory_limit, or SET gpu.engine = 'cpu'"
            )),
            other => Self::External(Box::new(other)),
        }
    }
}

pub fn out_of_device_memory(requested: usize) -> DataFusionError {
    CudaError::OutOfMemory { requested }.into()
}

pub struct Settings<'a> {
    pub ordinal: usize,
    pub memory_limit: Option<usize>,
    /// The types of the rows' columns.
    pub schema: &'a Schema,
    /// Whether sort keys can be of any length, and so too long for a radix sort.
    pub sort_keys_vary: bool,
    pub slice_weight: u64,
    /// It gets fewer where they would make the slices smaller.
    pub lanes: usize,
    /// Whether rows will also come as Parquet pages, which take a share of the memory.
    pub takes_pages: bool,
    /// The host memory for staging.
    pub transfer_budget: usize,
}

pub struct GpuEngine {
    // The streams go first: dropping one waits for the work that uses the pools.
    stager: Stager,
    lanes: Mutex<Vec<Lane>>,
    pub pages: PageIntake,
    card: Arc<SharedCard>,
    pinned: Arc<PinnedPool>,
    columns: Columns,
    sort_keys_vary: bool,
    appetite: Appetite,
    metrics: Arc<Metrics>,
}

/// The memory of one window's batches.
pub struct Space {
    arena: Arc<Mutex<Arena>>,
    rows: usize,
    size: usize,
}

impl GpuEngine {
    /// Fails, with no row taken, unless the device is usable and has memory to spare.
    pub fn new(
        settings: Settings<'_>,
        memory: &Arc<HostMemory>,
        metrics: &Arc<Metrics>,
    ) -> cuda::Result<Self> {
        let device = Device::open(settings.ordinal)?;
        let card = SharedCard::join(&device, settings.ordinal, settings.memory_limit)?;
        let limit = card.limit;
        if limit < SMALLEST_BUDGET {
            return Err(CudaError::OutOfMemory {
                requested: SMALLEST_BUDGET,
            });
        }
        let weight_at_once = (limit / 4 / SCRATCH_PER_WEIGHT) as u64;
        let lanes = (weight_at_once / settings.slice_weight) as usize;
        let lanes = lanes.min(settings.lanes).max(FEWEST_LANES);
        let slice_weight = settings.slice_weight.min(weight_at_once / lanes as u64);
        let scratch = slice_weight as usize * lanes * SCRATCH_PER_WEIGHT;
        let account = Arc::clone(memory);
        let pinned = || {
            let account = Arc::clone(&account);
            PinnedPool::new(&device, move |change| account.resize(change))
        };

        let stager = Stager::new(&device, pinned(), settings.transfer_budget);
        let pages = PageIntake::new(limit, pinned);
        let for_windows = limit - scratch - if settings.takes_pages { pages.share } else { 0 };
        let pinned = pinned();
        Ok(Self {
            stager,
            pages,
            lanes: Mutex::new(vec![Lane::new(&card.pool, &pinned)?]),
            card,
            pinned,
            columns: Columns::new(settings.schema),
            sort_keys_vary: settings.sort_keys_vary,
            // The ends of slabs go unused.
            appetite: Appetite {
                device_memory: Some(for_windows / 8 * 7),
                slice_weight,
                slices_at_once: lanes,
                slices_per_window: super::SLICES_PER_WINDOW,
            },
            metrics: Arc::clone(metrics),
        })
    }

    /// Runs `work` on a lane, with an arena for what must outlast the lane's scopes. If memory is
    /// short, runs it once more with no other lane at work.
    fn with_lane<T>(
        &self,
        work: impl Fn(&mut Lane, &mut Arena) -> cuda::Result<T>,
    ) -> cuda::Result<T> {
        let attempt = || {
            let idle = self.lanes.lock().pop();
            let mut lane = idle.map_or_else(|| Lane::new(&self.card.pool, &self.pinned), Ok)?;
            let mut kept = Arena::new(&self.card.pool);
            let outcome = work(&mut lane, &mut kept);
            lane.clear()?;
            self.lanes.lock().push(lane);
            self.metrics
                .peak_device_memory
                .set_max(self.card.pool.peak());
            outcome
        };
        let shared = self.card.scratch.read();
        match attempt() {
            Err(CudaError::OutOfMemory { .. }) => {
                drop(shared);
                let _alone = self.card.scratch.write();
                attempt()
            }
            outcome => outcome,
        }
    }
}

/// For work that cannot be made smaller, when someone else has the memory it was promised.
fn patiently<T>(work: impl Fn() -> cuda::Result<T>) -> cuda::Result<T> {
    let began = Instant::now();
    loop {
        match work() {
            Err(CudaError::OutOfMemory { .. }) if began.elapsed() < PATIENCE => {
                std::thread::sleep(RETRY_INTERVAL)
            }
            outcome => return outcome,
        }
    }
}

impl Engine for GpuEngine {
    type Batch = Batch;
    type Space = Space;
    type Window = Window;

    fn appetite(&self) -> Appetite {
        let share = |memory| memory / Arc::strong_count(&self.card);
        Appetite {
            device_memory: self.appetite.device_memory.map(share),
            ..self.appetite
        }
    }

    fn prepare(&self, rows: Rows) -> Result<(Batch, Footprint)> {
        let sort_keys: Option<BinaryArray> =
            rows.sort_keys().filter(|_| self.sort_keys_vary).cloned();
        let on_host = rows
            .column_sizes
            .iter()
            .zip(self.columns.on_device())
            .filter(|(_, on_device)| !on_device);
        let mut host: usize = on_host.map(|(size, _)| size).sum();
        if sort_keys.is_some() {
            host += rows.column_sizes[rows.columns.len() - 1] + size_of_val(&*rows.key_ids);
        }
        let batch = Batch::new(&self.columns, rows, sort_keys)?;
        let footprint = Footprint {
            host: host + batch.host_size(),
            device: batch.size() + batch.resident_size() + batch.rows * ORDER_BYTES_PER_ROW,
        };
        Ok((batch, footprint))
    }

    fn new_space(&self) -> Space {
        Space {
            arena: Arc::new(Mutex::new(Arena::for_bulk(&self.card.pool))),
            rows: 0,
            size: 0,
        }
    }

    fn place(&self, space: &mut Space, batch: &mut Batch) -> Result<bool> {
        // Rows on the device are stuck there unless they can still be sorted and encoded.
        let to_encode = self.appetite.slice_weight as usize * SCRATCH_PER_WEIGHT;
        let headroom = to_encode.min(space.size + SMALLEST_BUDGET / 4)
            + (space.rows + batch.rows) * ORDER_BYTES_PER_ROW;
        let headroom = self.card.headroom_for(headroom, space.rows == 0);
        match space.arena.lock().alloc_leaving(batch.size(), headroom) {
            Ok(block) => batch.place(block, Arc::clone(&space.arena) as _),
            Err(error @ CudaError::OutOfMemory { .. }) if batch.size() > self.card.limit / 2 => {
                return Err(error.into());
            }
            Err(CudaError::OutOfMemory { .. }) => return Ok(false),
            Err(error) => return Err(error.into()),
        }
        space.rows += batch.rows;
        space.size += batch.size() + batch.resident_size();
        Ok(true)
    }

    fn stage(&self, batch: &mut Batch) -> Result<()> {
        Ok(self.stager.upload(batch)?)
    }

    fn order(&self, batches: Vec<Batch>, keys: usize) -> Result<(Window, Vec<u32>)> {
        self.stager.wait()?;
        let mut window = Window::new(batches, &self.card.pool);
        let sorted_on_host = window.sort_on_host_if_needed();
        let (order, ends) = patiently(|| {
            self.with_lane(|lane, _| window.sort(lane, keys, sorted_on_host.as_deref()))
        })?;
        window.set_order(order);
        Ok((window, ends))
    }

    fn cut(&self, window: &Window, ranges: &[Range<u32>], limits: CutLimits) -> Result<Vec<Part>> {
        Ok(patiently(|| {
            self.with_lane(|lane, _| window.cut(lane, ranges, limits))
        })?)
    }

    fn encode(
        &self,
        window: &Window,
        layout: &Layout,
        parts: &[Part],
    ) -> Result<Vec<Vec<RowGroup>>> {
        let slice = slice::Slice {
            window,
            layout,
            columns: &self.columns,
            parts,
            pinned: &self.pinned,
            metrics: &self.metrics,
        };
        let attempt = || self.with_lane(|lane, kept| slice.encode_on_device(lane, kept));
        let is_one_fitting_row = matches!(parts, [part] if part.rows.len() == 1 && part.weight <= self.appetite.slice_weight);
        match (
            if is_one_fitting_row {
                patiently(attempt)
            } else {
                attempt()
            },
            parts,
        ) {
            (Ok(encoded), _) => Ok(slice
                .finish_on_host(encoded)?
                .into_iter()
                .map(|group| vec![group])
                .collect()),
            (Err(CudaError::OutOfMemory { .. }), [part]) if part.rows.len() > 1 => {
                let middle = part.rows.start.midpoint(part.rows.end);
                let halves = [part.rows.start..middle, middle..part.rows.end]
                    .map(|rows| Part { rows, ..*part });
                Ok(vec![
                    self.encode_halves(window, layout, &halves)?
                        .into_iter()
                        .flatten()
                        .collect(),
                ])
            }
            (Err(CudaError::OutOfMemory { .. }), [_, _, ..]) => {
                self.encode_halves(window, layout, parts)
            }
            (Err(error), _) => Err(error.into()),
        }
    }
}

impl GpuEngine {
    fn encode_halves(
        &self,
        window: &Window,
        layout: &Layout,
        parts: &[Part],
    ) -> Result<Vec<Vec<RowGroup>>> {
        let (first, second) = parts.split_at(parts.len() / 2);
        let mut groups = self.encode(window, layout, first)?;
        groups.extend(self.encode(window, layout, second)?);
        Ok(groups)
    }
}
