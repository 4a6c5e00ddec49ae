//! Compresses pages on the host.

use std::cell::RefCell;

use bytes::Bytes;
use datafusion::common::Result;
use parquet::basic::Compression;
use parquet::compression::{Codec, CodecOptions, create_codec};

thread_local! {
    /// Making a zstd codec takes longer than a small page does.
    static CODECS: RefCell<Vec<(Compression, Box<dyn Codec>)>> = RefCell::default();
}

/// Returns `front` as it is, followed by `rest` compressed.
pub fn compress(compression: Compression, front: &[u8], rest: &[u8]) -> Result<Bytes> {
    CODECS.with_borrow_mut(|codecs| {
        if !codecs.iter().any(|(made_for, _)| *made_for == compression) {
            let codec = create_codec(compression, &CodecOptions::default())?;
            codecs.extend(codec.map(|codec| (compression, codec)));
        }
        let mut stored = front.to_vec();
        match codecs.iter_mut().find(|(it, _)| *it == compression) {
            Some((_, codec)) => codec.compress(rest, &mut stored)?,
            None => stored.extend_from_slice(rest),
        }
        stored.shrink_to_fit();
        Ok(stored.into())
    })
}
