//! Reads the pages of Parquet columns for a decoder, and decodes plain numbers on the host.
//!
//! ```text
//! shape    which columns can be decoded, and into what
//! local    a file on this machine, read with no other thread in between
//! source   a file's bytes, a bounded window of each column chunk at a time
//! runs     tables that say where each number of RLE, bit-packed and DELTA data lies
//! survey   a decompressed page, with those tables and its counts
//! reader   the pages of several columns that cover the same rows
//! lists    where their lists end
//! values   the numbers of a page
//! vectors  lists of numbers as Arrow arrays
//! ```
//!
//! What is sequential in a page, the chain of run headers and string lengths, is walked here, and
//! every bound is checked on the way. A decoder can then take each value on its own, and trust the
//! tables. The encodings are those of <https://parquet.apache.org/docs/file-format/data-pages/encodings/>.

mod lists;
pub mod local;
mod reader;
mod runs;
mod shape;
mod source;
mod survey;
mod values;
mod vectors;

use std::panic::{AssertUnwindSafe, catch_unwind};

use parquet::errors::{ParquetError, Result};

pub use lists::{List, Piece};
pub use reader::{BEST_UNIT, ColumnPages, GroupReader, Unit, unit_cost};
pub use shape::{Shape, has_same_values, is_decodable, only_leaves};
pub use source::FileBytes;
pub use survey::{Page, Values};
pub use vectors::vector_items;

fn damaged<T>(problem: &str) -> Result<T> {
    Err(ParquetError::General(problem.into()))
}

/// parquet asserts some of what a damaged file can contradict.
pub fn without_panic<T>(read: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(read)).unwrap_or_else(|_| damaged("the file is damaged"))
}
