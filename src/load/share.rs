//! Which rows a rank gets.

use std::ops::Range;

use datafusion::common::{Result, plan_err};

/// One rank's part of the rows.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Share {
    /// Every row.
    All,
    /// One of `world_size` intervals. The first ranks get one row more where rows are left over.
    Even {
        /// From 0.
        rank: usize,
        /// The number of ranks.
        world_size: usize,
    },
    /// One of consecutive intervals of the given sizes.
    Rows {
        /// From 0.
        rank: usize,
        /// They must add up to the rows in the files.
        rows_per_rank: Vec<usize>,
    },
    /// Blocks of rows, dealt to the ranks in turn. For binary files only.
    RoundRobin {
        /// From 0.
        rank: usize,
        /// The number of ranks.
        world_size: usize,
        /// The rows in a block.
        block_rows: usize,
    },
}

impl Share {
    pub(super) fn check(&self) -> Result<()> {
        let (rank, ranks) = match self {
            Self::All => return Ok(()),
            Self::RoundRobin { block_rows: 0, .. } => {
                return plan_err!("a round-robin block must have at least 1 row");
            }
            Self::Even { rank, world_size }
            | Self::RoundRobin {
                rank, world_size, ..
            } => (*rank, *world_size),
            Self::Rows {
                rank,
                rows_per_rank,
            } => (*rank, rows_per_rank.len()),
        };
        if rank >= ranks {
            return plan_err!("there is no rank {rank} in a world of {ranks}; ranks count from 0");
        }
        Ok(())
    }

    pub(super) fn of(&self, total: usize) -> Result<Selection> {
        let interval = |start, block| Selection {
            start,
            block,
            period: usize::MAX,
            total,
        };
        Ok(match *self {
            Self::All => interval(0, total),
            Self::Even { rank, world_size } => {
                let (each, left_over) = (total / world_size, total % world_size);
                interval(
                    rank * each + rank.min(left_over),
                    each + usize::from(rank < left_over),
                )
            }
            Self::Rows {
                rank,
                ref rows_per_rank,
            } => {
                let sum: u128 = rows_per_rank.iter().map(|rows| *rows as u128).sum();
                if sum != total as u128 {
                    return plan_err!(
                        "the rows per rank add up to {sum}, but the files have {total}"
                    );
                }
                interval(rows_per_rank[..rank].iter().sum(), rows_per_rank[rank])
            }
            Self::RoundRobin {
                rank,
                world_size,
                block_rows,
            } => Selection {
                period: world_size.saturating_mul(block_rows),
                ..interval(rank.saturating_mul(block_rows), block_rows)
            },
        })
    }
}

/// Of `total` rows, `block` from `start`, and as many again every `period`.
#[derive(Clone, Copy, Debug)]
pub struct Selection {
    start: usize,
    block: usize,
    period: usize,
    total: usize,
}

impl Selection {
    pub fn len(self) -> usize {
        self.before(self.total)
    }

    /// The chosen rows before `row`: its place in the tensor.
    pub fn before(self, row: usize) -> usize {
        let past_start = row.saturating_sub(self.start);
        past_start / self.period * self.block + (past_start % self.period).min(self.block)
    }

    /// The runs of chosen rows in `rows`.
    pub fn within(self, rows: Range<usize>) -> impl Iterator<Item = Range<usize>> + Send {
        let skipped = rows.start.saturating_sub(self.start) / self.period;
        (self.start + skipped * self.period..rows.end)
            .step_by(self.period)
            .map(move |start| start.max(rows.start)..start.saturating_add(self.block).min(rows.end))
            .filter(|run| !run.is_empty())
    }

    /// From the first chosen row in `rows` to the last, if there is any.
    pub fn span(self, rows: Range<usize>) -> Option<Range<usize>> {
        let (first, last) = (
            self.before(rows.start),
            self.before(rows.end).checked_sub(1)?,
        );
        let nth = |place: usize| self.start + place / self.block * self.period + place % self.block;
        (first <= last).then(|| nth(first)..nth(last) + 1)
    }
}
