//! Reads a local file on the calling thread.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use object_store::path::Path;
use object_store::{GetResultPayload, ObjectStore, ObjectStoreExt};
use rustix::buffer::spare_capacity;
use rustix::io::{pread, retry_on_intr};

/// The file behind an object, if it has one of this size. Otherwise the store is read as any other,
/// and reports what is wrong.
pub async fn open(store: &dyn ObjectStore, location: &Path, size: u64) -> Option<Arc<File>> {
    let object = store.get(location).await.ok()?;
    match object.payload {
        GetResultPayload::File(file, _) if object.meta.size == size => Some(Arc::new(file)),
        _ => None,
    }
}

/// Less than `range` where the file ends sooner.
pub fn read(file: &File, range: &Range<u64>) -> io::Result<Bytes> {
    // A damaged footer can ask for any size, and a page's has 31 bits.
    let size = (range.end - range.start).min(u32::MAX.into()) as usize;
    let mut bytes = Vec::with_capacity(size);
    while bytes.len() < size {
        let at = range.start + bytes.len() as u64;
        if retry_on_intr(|| pread(file, spare_capacity(&mut bytes), at))? == 0 {
            break;
        }
    }
    bytes.truncate(size);
    Ok(bytes.into())
}
