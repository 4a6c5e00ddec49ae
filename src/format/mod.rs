//! Parquet itself: how a write's columns are laid out, their encoded chunks, and footers.
//!
//! See <https://parquet.apache.org/docs/file-format/>.

mod bounds;
mod chunk;
mod codec;
mod footer;
mod layout;
mod properties;

pub use bounds::{Bound, Bounds, ValueOrder};
pub use chunk::{Chunk, ChunkMeta, DataPage, DictionaryKind, PageMeta};
pub use codec::compress;
pub use footer::{FileBuilder, RowGroup};
pub use layout::{DictionaryUse, Layout, Leaf, child_fields};
