//! Keeps bytes in pinned memory, from where they reach the device with no further copy.

use std::sync::Arc;

use bytes::Bytes;

use super::{Pinned, PinnedPool};

/// Three huge pages. Pinning costs a call of the driver for each piece.
const PIECE: usize = 6 << 20;
/// Less is not worth a transfer of its own, and more would leave much of a piece unused.
const SIZES: std::ops::RangeInclusive<usize> = 256 << 10..=PIECE / 2;

/// Fills one piece after the other. A piece returns to its pool when all its bytes are dropped.
pub struct Shelf {
    pool: Arc<PinnedPool>,
    /// With the address of its first byte, and the number that are used.
    filling: Option<(Arc<Pinned>, usize, usize)>,
}

struct Kept {
    _piece: Arc<Pinned>,
    address: usize,
    len: usize,
}

impl AsRef<[u8]> for Kept {
    fn as_ref(&self) -> &[u8] {
        let start = std::ptr::with_exposed_provenance(self.address);
        // SAFETY: the piece is alive, and these bytes of it are not written again while it is.
        unsafe { std::slice::from_raw_parts(start, self.len) }
    }
}

impl Shelf {
    pub fn new(pool: &Arc<PinnedPool>) -> Self {
        Self {
            pool: Arc::clone(pool),
            filling: None,
        }
    }

    /// A pinned copy of `bytes`, unless they are better off where they are.
    pub fn keep(&mut self, bytes: &[u8]) -> Option<Bytes> {
        let len = Some(bytes.len()).filter(|len| SIZES.contains(len))?;
        self.filling.take_if(|(_, _, used)| *used + len > PIECE);
        if self.filling.is_none() {
            let mut piece = self.pool.take(PIECE).ok()?;
            let start = piece.as_mut_ptr().expose_provenance();
            self.filling = Some((Arc::new(piece), start, 0));
        }
        let (piece, start, used) = self.filling.as_mut()?;
        let address = *start + *used;
        *used += len.next_multiple_of(64);
        let to = std::ptr::with_exposed_provenance_mut(address);
        // SAFETY: the range is inside the piece, and past all that was handed out of it.
        unsafe { std::ptr::copy_nonoverlapping(bytes.as_ptr(), to, len) };
        Some(Bytes::from_owner(Kept {
            _piece: Arc::clone(piece),
            address,
            len,
        }))
    }
}
