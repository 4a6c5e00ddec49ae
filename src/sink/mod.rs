//! The way of a row, whichever engine encodes it.
//!
//! ```text
//! pace        fast sources take turns to read
//! intake      a batch gets a key id, a weight and a sort key for each row
//! feeder      the first rows decide the engine
//! windows     rows wait, inside the budgets, until a window is worth encoding
//! drain       the engine orders the window; it is cut into parts, and encoded a slice at a time
//!   runs      under ORDER BY, windows of an input that does not fit are kept, then merged
//! files       each key's pieces go to its writer, in order
//! key_writer  pieces become row groups, and row groups files
//! write       starts all this, seals the files, and commits them or removes them
//! ```
//!
//! Each stage has threads of its own, and a full stage makes the one before it wait.

mod compatibility;
mod dataset_options;
mod dataset_writer;
mod dealer;
mod drain;
mod feeder;
mod files;
mod frames;
mod intake;
mod key_writer;
mod keys;
mod pace;
mod row_group;
mod runs;
mod sizing;
mod spec;
mod tasks;
mod windows;
mod write;

use std::sync::Arc;

pub use dataset_options::DatasetOptions;
pub use dataset_writer::DatasetWriter;
pub use feeder::Feeder;
pub use files::{Sealed, WrittenFile};
pub use intake::{Input, InputStream, Rebatcher, batch_of};
pub use keys::directory_name;
pub use sizing::Profile;
pub use spec::{Destination, WriteSpec};
pub use write::{Write, off_runtime};

use crate::memory::{HostMemory, Pending};
use crate::metrics::Metrics;
use crate::store::Staging;

/// What the stages of one write share.
struct Shared {
    spec: Arc<WriteSpec>,
    keys: keys::KeyTable,
    observed: sizing::Observed,
    memory: Arc<HostMemory>,
    pending: Arc<Pending>,
    staging: Staging,
    tasks: Arc<tasks::Tasks>,
    metrics: Arc<Metrics>,
}
