//! A blocking semaphore, for descriptors and for bytes in flight.

use std::sync::Arc;

use parking_lot::{Condvar, Mutex};

pub(super) struct Permits {
    total: usize,
    free: Mutex<usize>,
    returned: Condvar,
}

pub(super) struct Permit {
    source: Arc<Permits>,
    amount: usize,
}

impl Permits {
    pub fn new(total: usize) -> Arc<Self> {
        Arc::new(Self {
            total,
            free: Mutex::new(total),
            returned: Condvar::new(),
        })
    }

    pub fn total(&self) -> usize {
        self.total
    }

    /// Waits for `amount`, or for everything if that is more than there is.
    pub fn take(self: &Arc<Self>, amount: usize) -> Permit {
        let amount = amount.min(self.total);
        let mut free = self.free.lock();
        self.returned.wait_while(&mut free, |free| *free < amount);
        *free -= amount;
        let source = Arc::clone(self);
        Permit { source, amount }
    }

    pub fn try_take_one(self: &Arc<Self>) -> Option<Permit> {
        let mut free = self.free.lock();
        *free = free.checked_sub(1)?;
        let source = Arc::clone(self);
        Some(Permit { source, amount: 1 })
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        *self.source.free.lock() += self.amount;
        self.source.returned.notify_all();
    }
}
