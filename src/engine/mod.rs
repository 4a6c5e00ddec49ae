//! Engines put a window of rows in order, and turn runs of those rows into column chunks.
//! Everything else about a write is the sink's, and the same for both.

pub mod cpu;
mod dictionary;
pub mod gpu;
mod rows;

use std::ops::{Add, Range, Sub};
use std::sync::LazyLock;
use std::time::Duration;

use datafusion::common::Result;

use crate::format::{Layout, RowGroup};
pub use rows::{Rows, cast_exactly, copy_of, held_schema, weight_of};

/// How long a write waits for device memory that others have taken, and how often it looks.
pub const PATIENCE: Duration = Duration::from_secs(20);
pub const RETRY_INTERVAL: Duration = Duration::from_millis(10);
/// With so many slices, the start and end of a window count for little.
const SLICES_PER_WINDOW: usize = 10;

/// The threads for work that is bound by the CPU, shared by all writes in the process.
pub static CORES: LazyLock<rayon::ThreadPool> = LazyLock::new(|| {
    let pool = rayon::ThreadPoolBuilder::new().thread_name(|n| format!("gpu-sink-cpu-{n}"));
    pool.build().expect("the process can start threads")
});

/// The memory that rows take while they wait in a window.
#[derive(Clone, Copy, Debug, Default)]
pub struct Footprint {
    pub host: usize,
    pub device: usize,
}

impl Footprint {
    pub fn fits(self, budget: Self) -> bool {
        self.host <= budget.host && self.device <= budget.device
    }
}

impl Add for Footprint {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            host: self.host + other.host,
            device: self.device + other.device,
        }
    }
}

impl Sub for Footprint {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self {
            host: self.host - other.host,
            device: self.device - other.device,
        }
    }
}

/// How an engine is best fed.
#[derive(Clone, Copy, Debug)]
pub struct Appetite {
    /// The most device memory for all windows together, if the engine uses any. It shrinks
    /// while other writes share the device.
    pub device_memory: Option<usize>,
    /// The weight of rows in one call of `encode`.
    pub slice_weight: u64,
    /// How many such calls to make at once.
    pub slices_at_once: usize,
    /// The fewest that make a window worth its start and end.
    pub slices_per_window: usize,
}

/// The most that a run of rows may hold, unless it is one row.
#[derive(Clone, Copy, Debug)]
pub struct CutLimits {
    pub rows: u32,
    pub weight: u64,
}

/// A run of ordered rows that belong to one key.
#[derive(Clone, Debug)]
pub struct Part {
    pub rows: Range<u32>,
    /// At least the sum of their weights.
    pub weight: u64,
}

pub trait Engine: Send + Sync + 'static {
    /// Rows on their way into a window.
    type Batch: Send;
    /// The memory of one window.
    type Space: Send;
    /// A window whose rows are in order.
    type Window: Send + Sync;

    fn appetite(&self) -> Appetite;

    fn prepare(&self, rows: Rows) -> Result<(Self::Batch, Footprint)>;

    fn new_space(&self) -> Self::Space;

    /// Finds room for a batch in a window, or says that there is none.
    fn place(&self, space: &mut Self::Space, batch: &mut Self::Batch) -> Result<bool>;

    /// Moves a batch into its room. Many are staged at once.
    fn stage(&self, batch: &mut Self::Batch) -> Result<()>;

    /// Sorts stably by key id, then by sort key. Also returns where the rows of each key id end.
    fn order(&self, batches: Vec<Self::Batch>, keys: usize) -> Result<(Self::Window, Vec<u32>)>;

    /// Cuts each range into parts of about equal size. The ranges cover the window, in order.
    fn cut(
        &self,
        window: &Self::Window,
        ranges: &[Range<u32>],
        limits: CutLimits,
    ) -> Result<Vec<Part>>;

    /// Encodes the columns of `layout`, which are the first of the rows' columns. Each part
    /// gives one row group, or several where memory is short.
    fn encode(
        &self,
        window: &Self::Window,
        layout: &Layout,
        parts: &[Part],
    ) -> Result<Vec<Vec<RowGroup>>>;
}
