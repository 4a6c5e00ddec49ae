//! The device memory that writes running at once have in common.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use parking_lot::{Mutex, RwLock};

use crate::cuda::{Device, DevicePool, Result};

/// By ordinal and `gpu.memory_limit`.
type Cards = BTreeMap<(usize, Option<usize>), Weak<SharedCard>>;

/// One for all writes with the same device and limit. The last of them frees its memory.
pub struct SharedCard {
    pub pool: Arc<DevicePool>,
    pub limit: usize,
    /// Held for writing by work that ran out of memory and tries again alone.
    pub scratch: RwLock<()>,
    most_headroom: AtomicUsize,
}

impl SharedCard {
    pub fn join(device: &Arc<Device>, ordinal: usize, asked: Option<usize>) -> Result<Arc<Self>> {
        static IN_USE: Mutex<Cards> = Mutex::new(BTreeMap::new());
        let mut in_use = IN_USE.lock();
        in_use.retain(|_, card| card.strong_count() > 0);
        if let Some(card) = in_use.get(&(ordinal, asked)).and_then(Weak::upgrade) {
            return Ok(card);
        }
        let free = device.free_memory()?;
        let limit = asked.map_or(free / 2, |limit| limit.min(free));
        let pool = DevicePool::new(Arc::clone(device), limit);
        let card = Arc::new(Self {
            pool,
            limit,
            scratch: RwLock::default(),
            most_headroom: AtomicUsize::new(0),
        });
        in_use.insert((ordinal, asked), Arc::downgrade(&card));
        Ok(card)
    }

    /// What a window must leave free, given what it needs itself: enough for any other window
    /// too. Only its first batch is let off, so that a write can always go on.
    pub fn headroom_for(&self, own: usize, is_first_batch: bool) -> usize {
        let most = self.most_headroom.fetch_max(own, Relaxed).max(own);
        if is_first_batch { own } else { most }
    }
}
