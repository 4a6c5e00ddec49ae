//! What a load asks of an object store, and how it stops.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use async_trait::async_trait;
use bytes::Bytes;
use datafusion::execution::object_store::ObjectStoreUrl;
use futures::stream::BoxStream;
use object_store::memory::InMemory;
use object_store::path::Path;
use object_store::{Result, *};
use parking_lot::Mutex;
use parquet::file::metadata::{PageIndexPolicy, ParquetMetaDataReader};
use tokio::sync::Notify;

use super::{Files, LoadOptions, Share, encode, float32, floats, interval, small_pages, vectors};
use std::sync::Arc;

#[derive(Debug, Default)]
struct Counting {
    inner: InMemory,
    reads: Mutex<Vec<(String, Range<u64>)>>,
    listed: Mutex<Vec<String>>,
    /// Makes reads from the start of a file wait for ever.
    stalls: AtomicBool,
    stalled: Notify,
}

impl std::fmt::Display for Counting {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Counting")
    }
}

#[async_trait]
impl ObjectStore for Counting {
    async fn get_ranges(&self, path: &Path, ranges: &[Range<u64>]) -> Result<Vec<Bytes>> {
        self.reads
            .lock()
            .extend(ranges.iter().map(|range| (path.to_string(), range.clone())));
        if self.stalls.load(SeqCst) && ranges[0].start == 4 {
            self.stalled.notify_one();
            std::future::pending::<()>().await;
        }
        self.inner.get_ranges(path, ranges).await
    }

    async fn get_opts(&self, path: &Path, options: GetOptions) -> Result<GetResult> {
        assert!(options.head, "this read would not be counted");
        self.inner.get_opts(path, options).await
    }

    fn list(&self, prefix: Option<&Path>) -> BoxStream<'static, Result<ObjectMeta>> {
        self.listed.lock().extend(prefix.map(Path::to_string));
        self.inner.list(prefix)
    }

    async fn list_with_delimiter(&self, prefix: Option<&Path>) -> Result<ListResult> {
        self.inner.list_with_delimiter(prefix).await
    }

    async fn put_opts(
        &self,
        path: &Path,
        payload: PutPayload,
        options: PutOptions,
    ) -> Result<PutResult> {
        self.inner.put_opts(path, payload, options).await
    }

    async fn put_multipart_opts(
        &self,
        path: &Path,
        options: PutMultipartOptions,
    ) -> Result<Box<dyn MultipartUpload>> {
        self.inner.put_multipart_opts(path, options).await
    }

    fn delete_stream(
        &self,
        paths: BoxStream<'static, Result<Path>>,
    ) -> BoxStream<'static, Result<Path>> {
        self.inner.delete_stream(paths)
    }

    async fn copy_opts(&self, from: &Path, to: &Path, options: CopyOptions) -> Result<()> {
        self.inner.copy_opts(from, to, options).await
    }
}

/// `mock://bucket/d` has the keys 0 and 1, each with one file of 400 rows of 64 values.
async fn dataset() -> (Files, Arc<Counting>, Bytes) {
    let (files, store) = (Files::new(), Arc::new(Counting::default()));
    let url = ObjectStoreUrl::parse("mock://bucket").unwrap();
    files
        .0
        .ctx
        .register_object_store(url.as_ref(), store.clone());
    let plain = small_pages().set_dictionary_enabled(false);
    let bytes = Bytes::from(encode(
        &[("v", vectors(0..400, 64)), ("other", vectors(0..400, 64))],
        plain,
    ));
    for path in ["d/k=0/a.parquet", "d/k=1/a.parquet"] {
        store.put(&path.into(), bytes.clone().into()).await.unwrap();
    }
    (files, store, bytes)
}

fn of_v(share: Share) -> LoadOptions {
    LoadOptions {
        columns: vec!["v".into()],
        share,
        ..float32()
    }
}

#[tokio::test]
async fn only_the_pages_of_the_interval_are_read() {
    let (files, store, bytes) = dataset().await;
    let footer = ParquetMetaDataReader::new()
        .with_offset_index_policy(PageIndexPolicy::Required)
        .parse_and_finish(&bytes)
        .unwrap();
    let rows = 170..230;
    for device in super::PLACES {
        let options = LoadOptions {
            device,
            ..of_v(interval(400 + rows.start, 400 + rows.end, 800))
        };
        let plan = files
            .plan(&["mock://bucket/d/*/a.parquet"], &options)
            .await
            .unwrap();
        store.reads.lock().clear();
        assert_eq!(
            plan.load().await.unwrap().to_vec::<f32>().unwrap(),
            floats(64 * rows.start..64 * rows.end)
        );

        let mut reads = store.reads.lock();
        assert!(reads.iter().all(|(path, _)| path == "d/k=1/a.parquet"));
        reads.retain(|(_, range)| range.end < bytes.len() as u64);
        for (group, columns) in footer.offset_index().unwrap().iter().enumerate() {
            for (column, index) in columns.iter().enumerate() {
                let pages = index.page_locations();
                assert!(pages.len() > 4);
                for (number, page) in pages.iter().enumerate() {
                    let end = pages
                        .get(number + 1)
                        .map_or(100, |next| next.first_row_index as usize);
                    let is_touched = column == 0
                        && 100 * group + (page.first_row_index as usize) < rows.end
                        && 100 * group + end > rows.start;
                    let is_read = reads
                        .iter()
                        .any(|(_, range)| range.contains(&(page.offset as u64)));
                    assert_eq!(
                        is_read, is_touched,
                        "page {number} of column {column} in group {group}"
                    );
                }
            }
        }
    }
}

#[tokio::test]
async fn only_the_chosen_keys_are_listed() {
    let (files, store, _) = dataset().await;
    let options = LoadOptions {
        keys: Some(vec![vec![("k".into(), 1.into())]]),
        ..of_v(Share::All)
    };
    assert_eq!(
        files
            .plan(&["mock://bucket/d/"], &options)
            .await
            .unwrap()
            .shape(),
        [400, 64]
    );
    assert_eq!(*store.listed.lock(), ["d/k=1"]);
}

#[tokio::test]
async fn dropping_a_load_stops_threads_that_wait_for_the_store() {
    let (files, store, _) = dataset().await;
    store.stalls.store(true, SeqCst);
    for device in super::PLACES {
        let options = LoadOptions {
            device,
            threads: Some(1),
            ..of_v(Share::All)
        };
        let plan = files.plan(&["mock://bucket/d"], &options).await.unwrap();
        store.reads.lock().clear();
        // A load can move between threads.
        let load = tokio::spawn(plan.load());
        store.stalled.notified().await;
        load.abort();
        assert!(load.await.unwrap_err().is_cancelled());
        // The first row group stalled, and the queued ones never began.
        let size = store
            .inner
            .head(&"d/k=0/a.parquet".into())
            .await
            .unwrap()
            .size;
        assert_eq!(
            store
                .reads
                .lock()
                .iter()
                .filter(|(_, range)| range.end < size)
                .count(),
            1
        );
    }
}
