//! Keeps fast sources from each reading a large batch that would only wait for its window.

use std::sync::Arc;
use std::time::{Duration, Instant};

use datafusion::common::Result;
use futures::{Stream, StreamExt, future::poll_fn, stream};
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// The bytes of batches that are being read, or are read and not yet staged.
const ROOM: usize = 256 << 20;
/// In bytes a second of one stream. Slower sources need every core that they can get.
const FAST: f64 = 5e8;

pub struct Pace {
    /// A permit a byte.
    room: Arc<Semaphore>,
    seen: Mutex<Seen>,
}

#[derive(Clone, Copy)]
struct Seen {
    last_size: usize,
    size: f64,
    reading: Duration,
    has_started: bool,
}

/// A batch's share of the room, until its last clone is dropped.
#[derive(Clone, Default)]
pub struct Turn {
    _permit: Option<Arc<OwnedSemaphorePermit>>,
    reading: Duration,
}

impl Pace {
    pub fn new() -> Self {
        Self {
            room: Arc::new(Semaphore::new(ROOM)),
            seen: Mutex::new(Seen {
                last_size: ROOM / 8,
                size: 0.0,
                reading: Duration::ZERO,
                has_started: false,
            }),
        }
    }

    /// Reads each of `batches` when there is room for one like the last.
    pub fn paced<T>(
        &self,
        batches: impl Stream<Item = Result<T>>,
    ) -> impl Stream<Item = Result<(T, Turn)>> {
        stream::unfold(Box::pin(batches), move |mut batches| async move {
            let mut permit = self.wait_for_room().await;
            let began = Instant::now();
            let batch = poll_fn(|context| {
                let poll = batches.poll_next_unpin(context);
                // It may be waiting for a stream that is waiting for room.
                permit.take_if(|_| poll.is_pending());
                poll
            });
            let batch = batch.await?;
            let turn = Turn {
                _permit: permit.map(Arc::new),
                reading: began.elapsed(),
            };
            Some((batch.map(|batch| (batch, turn)), batches))
        })
    }

    pub fn note_size(&self, turn: &Turn, size: usize) {
        let mut seen = self.seen.lock();
        seen.last_size = size;
        seen.size += size as f64;
        seen.reading += turn.reading;
    }

    /// Until then, the rows that were read are all in memory too.
    pub fn note_start(&self) {
        self.seen.lock().has_started = true;
    }

    async fn wait_for_room(&self) -> Option<OwnedSemaphorePermit> {
        let seen = *self.seen.lock();
        if seen.size < FAST * seen.reading.as_secs_f64() {
            return None;
        }
        // One batch can be read while another is staged, however large they are.
        let share = (seen.last_size * if seen.has_started { 1 } else { 4 }).min(ROOM / 2) as u32;
        Arc::clone(&self.room).acquire_many_owned(share).await.ok()
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    /// The turns that can be had at once, of at most 100.
    fn turns_after(size: usize, reading: Duration) -> Vec<Turn> {
        let pace = Pace::new();
        let first = Turn {
            reading,
            ..Default::default()
        };
        pace.note_size(&first, size);
        pace.note_start();
        let mut batches = Box::pin(pace.paced(stream::repeat_with(|| Ok(())).take(100)));
        std::iter::from_fn(|| Some(batches.next().now_or_never()??.unwrap().1)).collect()
    }

    #[test]
    fn only_fast_sources_of_large_batches_wait() {
        let (short, long) = (Duration::from_millis(10), Duration::from_secs(1));
        assert_eq!(turns_after(ROOM / 7, short).len(), 7);
        assert_eq!(turns_after(4 * ROOM, short).len(), 2);
        assert_eq!(turns_after(ROOM / 7, long).len(), 100);
        assert_eq!(turns_after(1 << 20, Duration::ZERO).len(), 100);
    }

    #[test]
    fn streams_that_wait_for_each_other_all_get_to_read() {
        let (pace, barrier) = (Pace::new(), tokio::sync::Barrier::new(32));
        let read = |_| {
            let batches = stream::once(barrier.wait().map(Ok));
            pace.paced(batches).count()
        };
        let mut all = futures::future::join_all((0..32).map(read));
        let counts = (0..100).find_map(|_| (&mut all).now_or_never());
        assert_eq!(counts, Some(vec![1; 32]));
    }
}
