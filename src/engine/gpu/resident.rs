//! Columns that are on the device before their rows enter a window.

use std::any::Any;
use std::sync::Arc;

use datafusion::arrow::buffer::ScalarBuffer;

use super::columns::{Columns, LeafPath};
use super::{GpuEngine, patiently};
use crate::cuda::abi::{Array, Source, Step, WeighLeafArgs};
use crate::cuda::{self, Buffer, Lane};

/// The Arrow nodes of each column, parent first; `None` for a column that is on the host.
pub type ResidentColumns = Arc<[Option<Vec<Array>>]>;

/// Some rows of such columns.
#[derive(Clone, Debug)]
pub struct Resident {
    pub columns: ResidentColumns,
    /// Keeps the columns' memory.
    pub(super) _owner: Arc<dyn Any + Send + Sync>,
    /// How much of that memory these rows answer for to the budget.
    pub size: usize,
    /// Counts it against the source's own share until the rows have a place in a window.
    pub transit: Option<Arc<dyn Any + Send + Sync>>,
    pub(super) first_row: u32,
    /// The rows, counted from `first_row`, unless they follow each other from there.
    pub(super) picks: Option<ScalarBuffer<u32>>,
    /// What these columns add to the weight of each row.
    pub weights: ScalarBuffer<u32>,
}

impl GpuEngine {
    /// Takes `rows` rows of columns that lie in memory which `owner` keeps, and no budget counts.
    pub fn borrow(
        &self,
        columns: ResidentColumns,
        rows: usize,
        owner: Arc<dyn Any + Send + Sync>,
    ) -> cuda::Result<Resident> {
        let weights = patiently(|| {
            self.with_lane(|lane, _| weigh(lane, &self.columns, &columns, rows, Buffer::default()))
        })?;
        Ok(Resident::new(columns, weights, owner))
    }

    /// Whether the device encodes a column of the rows.
    pub fn encodes(&self, column: usize) -> bool {
        self.columns.paths[column].is_ok()
    }
}

impl Resident {
    pub(super) fn new(
        columns: ResidentColumns,
        weights: ScalarBuffer<u32>,
        owner: Arc<dyn Any + Send + Sync>,
    ) -> Self {
        Self {
            columns,
            _owner: owner,
            size: 0,
            transit: None,
            first_row: 0,
            picks: None,
            weights,
        }
    }

    pub fn slice(&self, start: usize, count: usize) -> Self {
        let (first_row, picks) = match &self.picks {
            Some(picks) => (self.first_row, Some(picks.slice(start, count))),
            None => (self.first_row + start as u32, None),
        };
        Self {
            size: (self.size as f64 * count as f64 / self.weights.len() as f64) as usize,
            first_row,
            picks,
            weights: self.weights.slice(start, count),
            ..self.clone()
        }
    }

    /// Takes ascending `rows`, of which there is at least one. They answer for all the memory
    /// that no earlier pick does, as any of them keeps it.
    pub fn pick(&mut self, rows: Vec<u32>) -> Self {
        assert!(self.picks.is_none(), "rows are picked once");
        let (first, last) = (rows[0] as usize, rows[rows.len() - 1] as usize);
        let picked = if last - first + 1 == rows.len() {
            self.slice(first, rows.len())
        } else {
            let weights = rows.iter().map(|row| self.weights[*row as usize]).collect();
            Self {
                weights,
                picks: Some(rows.into()),
                ..self.clone()
            }
        };
        Self {
            size: std::mem::take(&mut self.size),
            ..picked
        }
    }
}

/// The weight of each of `rows` rows. Unpacked lists of the wrong fixed size count in `faults`.
pub fn weigh(
    lane: &mut Lane,
    schema: &Columns,
    columns: &ResidentColumns,
    rows: usize,
    faults: Buffer<u32>,
) -> cuda::Result<ScalarBuffer<u32>> {
    let (mut each, mut varying) = (0u32, None);
    for (paths, nodes) in schema.paths.iter().zip(columns.iter()) {
        let (Ok(paths), Some(nodes)) = (paths, nodes) else {
            continue;
        };
        let (constant, others): (Vec<_>, Vec<_>) =
            paths.iter().partition(|path| path.has_constant_weight());
        each = constant
            .iter()
            .fold(each, |sum, path| sum.saturating_add(path.value_weight()));
        if others.is_empty() {
            continue;
        }
        let weights = match varying {
            Some(weights) => weights,
            None => *varying.insert(lane.filled::<u32>(rows, 0)?),
        };
        let nodes = lane.upload(nodes)?;
        for path in others {
            weigh_leaf(lane, path, nodes, weights, faults)?;
        }
    }
    let varying = varying.map_or(Ok(vec![0; rows]), |weights| lane.download(weights))?;
    Ok(varying
        .into_iter()
        .map(|weight| weight.saturating_add(each))
        .collect())
}

fn weigh_leaf(
    lane: &mut Lane,
    path: &LeafPath,
    nodes: Buffer<Array>,
    weights: Buffer<u32>,
    faults: Buffer<u32>,
) -> cuda::Result<()> {
    let root = path.steps[0].node;
    let steps = path.steps.iter().map(|step| Step {
        arrays: nodes.item(step.node - root),
        ..step.step
    });
    let steps: Vec<_> = steps.collect();
    let (read, size) = path.string_reading().unwrap_or_default();
    let args = WeighLeafArgs {
        steps: lane.upload(&steps)?.ptr(),
        weights: weights.ptr(),
        faults: faults.ptr(),
        source: Source {
            arrays: steps[steps.len() - 1].arrays,
            read,
            size,
        },
        step_count: steps.len() as u32,
        value_weight: path.value_weight(),
        count: weights.len() as u64,
    };
    lane.launch_threads(weights.len(), args)
}
