//! One file of a load: its name, its bytes and its footer.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use datafusion::common::{DataFusionError, Result, exec_datafusion_err, exec_err};
use futures::future::BoxFuture;
use futures::{FutureExt, TryFutureExt};
use object_store::ObjectStore;
use object_store::path::Path;
use parquet::DecodeResult;
use parquet::arrow::arrow_reader::ArrowReaderOptions;
use parquet::arrow::async_reader::AsyncFileReader;
use parquet::errors::{ParquetError, Result as ParquetResult};
use parquet::file::metadata::{
    PageIndexPolicy, ParquetMetaData, ParquetMetaDataOptions, ParquetMetaDataPushDecoder,
    ParquetStatisticsPolicy,
};

use super::workers::Context;
use crate::pages::{local, without_panic};

/// Most footers are in the last bytes of this size, and so take one request.
const FOOTER_GUESS: u64 = 16 << 10;

/// An object store, and how paths in it begin.
#[derive(Debug)]
pub struct Store {
    pub objects: Arc<dyn ObjectStore>,
    pub prefix: String,
    pub is_local: bool,
}

#[derive(Debug)]
pub struct File {
    pub store: Arc<Store>,
    pub location: Path,
    pub size: u64,
    /// Whether it was merely in a directory, and not named by a path or a pattern.
    pub is_incidental: bool,
    /// Which of the chosen keys it belongs to.
    pub key: usize,
}

impl File {
    pub fn name(&self) -> String {
        format!("{}{}", self.store.prefix, self.location)
    }

    pub fn has_extension(&self, extensions: &[&str]) -> bool {
        let own = self.location.extension().unwrap_or_default();
        extensions
            .iter()
            .any(|other| own.eq_ignore_ascii_case(other))
    }

    /// Puts the file's name in front of an error.
    pub fn blame(&self, error: DataFusionError) -> DataFusionError {
        match error {
            DataFusionError::Execution(text) | DataFusionError::Plan(text) => {
                exec_datafusion_err!("{}: {text}", self.name())
            }
            other => other.context(self.name()),
        }
    }

    pub async fn open_if_local(&self) -> Option<Arc<std::fs::File>> {
        let store = Some(&self.store).filter(|store| store.is_local)?;
        local::open(&*store.objects, &self.location, self.size).await
    }

    pub async fn read(&self, ranges: &[Range<u64>]) -> Result<Vec<Bytes>> {
        if ranges
            .iter()
            .any(|range| range.start > range.end || range.end > self.size)
        {
            return exec_err!("the file ends before its data does");
        }
        let parts = self
            .store
            .objects
            .get_ranges(&self.location, ranges)
            .await?;
        let sizes = ranges.iter().map(|range| range.end - range.start);
        if !sizes.eq(parts.iter().map(|part| part.len() as u64)) {
            return exec_err!("the file has become shorter since it was listed");
        }
        Ok(parts)
    }

    pub async fn footer(&self) -> Result<ParquetMetaData> {
        let unused = ParquetMetaDataOptions::new()
            .with_encoding_stats_policy(ParquetStatisticsPolicy::SkipAll)
            .with_size_stats_policy(ParquetStatisticsPolicy::SkipAll);
        let decoder = ParquetMetaDataPushDecoder::try_new(self.size)?
            .with_page_index_policy(PageIndexPolicy::Skip)
            .with_metadata_options(Some(Arc::new(unused)));
        self.decode(
            decoder,
            Some(self.size.saturating_sub(FOOTER_GUESS)..self.size),
        )
        .await
    }

    pub async fn with_offset_index(&self, footer: ParquetMetaData) -> Result<ParquetMetaData> {
        let decoder = ParquetMetaDataPushDecoder::try_new_with_metadata(self.size, footer)?
            .with_column_index_policy(PageIndexPolicy::Skip)
            .with_offset_index_policy(PageIndexPolicy::Optional);
        self.decode(decoder, None).await
    }

    async fn decode(
        &self,
        mut decoder: ParquetMetaDataPushDecoder,
        guess: Option<Range<u64>>,
    ) -> Result<ParquetMetaData> {
        let mut ranges = Vec::from_iter(guess);
        loop {
            if !ranges.is_empty() {
                let parts = self.read(&ranges).await?;
                decoder.push_ranges(ranges, parts)?;
            }
            ranges = match without_panic(|| decoder.try_decode())? {
                DecodeResult::NeedsData(ranges) => ranges,
                DecodeResult::Data(footer) => return Ok(footer),
                DecodeResult::Finished => return exec_err!("the file has no footer"),
            };
        }
    }
}

/// A file's pages, for a job that may be stopped.
pub struct PageSource(pub Arc<File>, pub Context);

impl AsyncFileReader for PageSource {
    fn get_bytes(&mut self, range: Range<u64>) -> BoxFuture<'_, ParquetResult<Bytes>> {
        self.get_byte_ranges(vec![range])
            .map_ok(|mut parts| parts.remove(0))
            .boxed()
    }

    fn get_byte_ranges(
        &mut self,
        ranges: Vec<Range<u64>>,
    ) -> BoxFuture<'_, ParquetResult<Vec<Bytes>>> {
        async move {
            self.1
                .unless_stopped(self.0.read(&ranges))
                .await
                .map_err(external)
        }
        .boxed()
    }

    fn get_metadata<'a>(
        &'a mut self,
        _: Option<&'a ArrowReaderOptions>,
    ) -> BoxFuture<'a, ParquetResult<Arc<ParquetMetaData>>> {
        self.0.footer().map_ok(Arc::new).map_err(external).boxed()
    }
}

fn external(error: DataFusionError) -> ParquetError {
    ParquetError::External(error.into())
}
