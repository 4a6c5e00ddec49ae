//! Takes Parquet pages in: decodes them into device memory that a window then keeps.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::resident::{self, Resident};
use super::{GpuEngine, SMALLEST_BUDGET};
use crate::cuda::{self, Arena, Lane, PinnedPool, Shelf};
use crate::decode;
use crate::pages::{BEST_UNIT, ColumnPages, Unit, unit_cost};

/// The device memory and lanes for pages on their way into a window.
pub struct PageIntake {
    pub(super) share: usize,
    /// A permit a byte.
    room: Arc<Semaphore>,
    lanes: Mutex<Vec<Lane>>,
    pinned: Arc<PinnedPool>,
    for_shelves: Arc<PinnedPool>,
}

impl PageIntake {
    pub(super) fn new(limit: usize, new_pool: impl Fn() -> Arc<PinnedPool>) -> Self {
        let share = (limit / 8).min(1 << 30);
        Self {
            share,
            room: Arc::new(Semaphore::new(share)),
            lanes: Mutex::default(),
            pinned: new_pool(),
            for_shelves: new_pool(),
        }
    }

    /// Within the device's share of memory, and within `host_share` too.
    pub fn unit_cost(&self, readers: usize, host_share: usize) -> usize {
        unit_cost(readers, self.share.min(host_share))
    }

    /// For a reader of units that cost `unit_cost`, unless it would take more memory than they do.
    pub fn shelf(&self, unit_cost: usize) -> Option<Shelf> {
        (unit_cost >= BEST_UNIT / 2).then(|| Shelf::new(&self.for_shelves))
    }

    /// Waits until there is room for a unit, or returns `None` if there never will be.
    pub async fn reserve(&self, unit: &Unit) -> Option<OwnedSemaphorePermit> {
        let cost: usize = unit.columns.iter().map(ColumnPages::cost).sum();
        let room = (cost <= self.share).then(|| Arc::clone(&self.room))?;
        room.acquire_many_owned(cost as u32).await.ok()
    }
}

impl GpuEngine {
    /// Decodes a unit whose columns are the rows' `columns`. Returns `None` for damaged pages.
    pub fn decode(
        &self,
        unit: &Unit,
        columns: &[usize],
        room: OwnedSemaphorePermit,
    ) -> cuda::Result<Option<Resident>> {
        let idle = self.pages.lanes.lock().pop();
        let mut lane = idle.map_or_else(|| Lane::new(&self.card.pool, &self.pages.pinned), Ok)?;
        let (mut arena, size) = (Arena::exact(&self.card.pool), decode::block_size(unit));
        let mut work = || {
            // The rows that windows hold must still be sorted and encoded.
            let headroom = self.card.headroom_for(SMALLEST_BUDGET / 4, false) + room.num_permits();
            let decoded = decode::decode(&mut lane, unit, arena.alloc_leaving(size, headroom)?)?;
            let mut by_column = vec![None; self.columns.paths.len()];
            for (column, nodes) in columns.iter().zip(decoded.columns) {
                by_column[*column] = Some(nodes);
            }
            let (columns, rows) = (by_column.into(), (unit.rows.end - unit.rows.start) as usize);
            let weights =
                resident::weigh(&mut lane, &self.columns, &columns, rows, decoded.faults)?;
            Ok((lane.download(decoded.faults)? == [0]).then_some((columns, weights)))
        };
        let outcome: cuda::Result<_> = work();
        lane.clear()?;
        self.pages.lanes.lock().push(lane);
        Ok(outcome?.map(|(columns, weights)| Resident {
            size: arena.size(),
            transit: Some(Arc::new(room)),
            ..Resident::new(columns, weights, Arc::new(arena))
        }))
    }
}
