//! Shares a write among several devices. Each key belongs to one worker, which has windows, runs
//! and files of its own, so a key still gets one file and its order.

use std::any::Any;
use std::cmp::Reverse;
use std::sync::Arc;

use async_trait::async_trait;
use datafusion::common::Result;
use datafusion::physical_plan::metrics::Count;
use futures::future::{join_all, try_join_all};
use parking_lot::Mutex;
use rayon::prelude::*;

use super::files::Sealed;
use super::pace::Turn;
use super::windows::Pipeline;
use super::{Shared, off_runtime};
use crate::engine::{CORES, Rows};

/// The weight that one thread splits at a time.
const DEALT_WEIGHT: u64 = 8 << 20;

pub struct Dealer {
    /// Each with the count of its rows.
    workers: Vec<(Box<dyn Pipeline>, Count)>,
    deal: Arc<Mutex<Deal>>,
}

struct Deal {
    /// By key id.
    owners: Vec<Option<usize>>,
    /// The weight that each worker has had.
    loads: Vec<u64>,
}

impl Deal {
    /// Gives each new key, the heaviest first, to the worker that has had the least.
    fn count<'a>(&mut self, batches: impl IntoIterator<Item = &'a Rows>) {
        let mut new = hashbrown::HashMap::<usize, u64>::new();
        for rows in batches {
            for (key, weight) in rows.key_ids.iter().zip(&rows.weights) {
                match self.owners.get(*key as usize) {
                    Some(Some(owner)) => self.loads[*owner] += u64::from(*weight),
                    _ => *new.entry(*key as usize).or_default() += u64::from(*weight),
                }
            }
        }
        let mut new = Vec::from_iter(new);
        new.sort_unstable_by_key(|(key, weight)| (Reverse(*weight), *key));
        for (key, weight) in new {
            let workers = 0..self.loads.len();
            let owner = workers
                .min_by_key(|worker| self.loads[*worker])
                .unwrap_or(0);
            self.loads[owner] += weight;
            self.owners.resize(self.owners.len().max(key + 1), None);
            self.owners[key] = Some(owner);
        }
    }

    /// The places of each worker's rows.
    fn places(&mut self, rows: &Rows) -> Vec<Vec<u32>> {
        self.count([rows]);
        let mut places = vec![Vec::new(); self.loads.len()];
        for (place, key) in (0..).zip(&rows.key_ids) {
            places[self.owners[*key as usize].expect("counted above")].push(place);
        }
        places
    }
}

impl Dealer {
    /// The keys of `first_rows` are dealt together, as they tell their sizes better than one batch.
    pub(super) fn new(
        shared: &Shared,
        workers: Vec<Box<dyn Pipeline>>,
        first_rows: &[Rows],
    ) -> Self {
        let mut deal = Deal {
            owners: Vec::new(),
            loads: vec![0; workers.len()],
        };
        deal.count(first_rows);
        // They count again when they are pushed.
        deal.loads.fill(0);
        let counts = (0..).map(|worker| shared.metrics.rows_of_worker(worker));
        Self {
            workers: workers.into_iter().zip(counts).collect(),
            deal: Arc::new(Mutex::new(deal)),
        }
    }
}

#[async_trait]
impl Pipeline for Dealer {
    async fn push(&self, rows: Rows, turn: Turn) -> Result<()> {
        let pieces = rows.split(DEALT_WEIGHT);
        for pieces in pieces.chunks(CORES.current_num_threads()) {
            let (deal, pieces) = (Arc::clone(&self.deal), pieces.to_vec());
            let split = move || {
                let places: Vec<_> = pieces.iter().map(|rows| deal.lock().places(rows)).collect();
                let shares = |(rows, places): (&Rows, Vec<Vec<u32>>)| {
                    places
                        .into_iter()
                        .map(|places| rows.take(places))
                        .collect::<Result<Vec<_>>>()
                };
                CORES.install(|| {
                    pieces
                        .par_iter()
                        .zip(places)
                        .map(shares)
                        .collect::<Result<Vec<_>>>()
                })
            };
            for shares in off_runtime(split).await? {
                let shares = self
                    .workers
                    .iter()
                    .zip(shares)
                    .filter(|(_, rows)| rows.len() > 0);
                let pushes = shares.map(|((worker, count), rows)| {
                    count.add(rows.len());
                    worker.push(rows, turn.clone())
                });
                try_join_all(Vec::from_iter(pushes)).await?;
            }
        }
        Ok(())
    }

    async fn finish_staging(&self) {
        join_all(
            self.workers
                .iter()
                .map(|(worker, _)| worker.finish_staging()),
        )
        .await;
    }

    fn close_window(&self) {
        self.workers
            .iter()
            .for_each(|(worker, _)| worker.close_window());
    }

    async fn seal(&self) -> Result<Vec<Sealed>> {
        let sealed = try_join_all(self.workers.iter().map(|(worker, _)| worker.seal()));
        Ok(sealed.await?.concat())
    }

    /// No one device can take rows whose keys are not known yet.
    fn engine(&self) -> Arc<dyn Any + Send + Sync> {
        Arc::new(())
    }
}
