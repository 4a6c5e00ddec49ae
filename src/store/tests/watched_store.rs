//! An in-memory object store that obeys [`Faults`] and keeps track of uploads.

use std::fmt;
use std::io::ErrorKind;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use async_trait::async_trait;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use object_store::memory::InMemory;
use object_store::path::Path;
use object_store::*;
use parking_lot::Mutex;

use super::faults::{Fate, Faults};

#[derive(Clone, Default)]
pub struct WatchedStore {
    pub inner: Arc<InMemory>,
    pub faults: Arc<Faults>,
    pub uploads: Arc<Uploads>,
}

#[derive(Default)]
pub struct Uploads {
    pub open: AtomicUsize,
    pub part_sizes: Mutex<Vec<usize>>,
    pub most_parts_at_once: AtomicUsize,
    parts_now: AtomicUsize,
    pub part_latency: Mutex<Duration>,
}

impl WatchedStore {
    async fn request<T>(
        &self,
        action: &str,
        path: &Path,
        send: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let source = "injected fault".into();
        let (path, store) = (path.to_string(), "watched");
        // Rules may block.
        match tokio::task::block_in_place(|| self.faults.fate(action, &path)) {
            Fate::Pass => send.await,
            Fate::LoseReply => send.await.and(Err(Error::Generic { store, source })),
            Fate::Fail(ErrorKind::PermissionDenied) => {
                Err(Error::PermissionDenied { path, source })
            }
            Fate::Fail(ErrorKind::Unsupported) => Err(Error::NotSupported { source }),
            Fate::Fail(_) => Err(Error::Generic { store, source }),
        }
    }
}

#[async_trait]
impl ObjectStore for WatchedStore {
    async fn put_opts(&self, path: &Path, data: PutPayload, opts: PutOptions) -> Result<PutResult> {
        let action = match opts.mode {
            PutMode::Create => "put",
            _ => "replace",
        };
        let put = self.inner.put_opts(path, data, opts);
        self.request(action, path, put).await
    }

    async fn put_multipart_opts(
        &self,
        path: &Path,
        opts: PutMultipartOptions,
    ) -> Result<Box<dyn MultipartUpload>> {
        let begin = self.inner.put_multipart_opts(path, opts);
        let inner = self.request("begin", path, begin).await?;
        self.uploads.open.fetch_add(1, SeqCst);
        Ok(Box::new(WatchedUpload {
            store: self.clone(),
            path: path.clone(),
            inner,
            is_open: true,
        }))
    }

    async fn get_opts(&self, path: &Path, opts: GetOptions) -> Result<GetResult> {
        self.request("get", path, self.inner.get_opts(path, opts))
            .await
    }

    fn delete_stream(
        &self,
        paths: BoxStream<'static, Result<Path>>,
    ) -> BoxStream<'static, Result<Path>> {
        let store = self.clone();
        let delete = move |path: Path| {
            let store = store.clone();
            async move {
                store
                    .request("remove", &path, store.inner.delete(&path))
                    .await?;
                Ok(path)
            }
        };
        paths.and_then(delete).boxed()
    }

    fn list(&self, prefix: Option<&Path>) -> BoxStream<'static, Result<ObjectMeta>> {
        let (store, prefix) = (self.clone(), prefix.cloned().unwrap_or_default());
        let listing = async move {
            let list = async { Ok(store.inner.list(Some(&prefix))) };
            store.request("list", &prefix, list).await
        };
        stream::once(listing).try_flatten().boxed()
    }

    async fn list_with_delimiter(&self, _: Option<&Path>) -> Result<ListResult> {
        unreachable!("the store layer lists recursively")
    }

    async fn copy_opts(&self, _: &Path, _: &Path, _: CopyOptions) -> Result<()> {
        unreachable!("the store layer sends each byte once")
    }
}

#[derive(Debug)]
struct WatchedUpload {
    store: WatchedStore,
    path: Path,
    inner: Box<dyn MultipartUpload>,
    is_open: bool,
}

impl WatchedUpload {
    async fn end(&mut self, action: &str) -> Result<PutResult> {
        let end = async {
            if !std::mem::take(&mut self.is_open) {
                let (path, source) = (self.path.to_string(), "no such upload".into());
                return Err(Error::NotFound { path, source });
            }
            self.store.uploads.open.fetch_sub(1, SeqCst);
            match action {
                "complete" => self.inner.complete().await,
                _ => Ok(PutResult {
                    e_tag: None,
                    version: None,
                }),
            }
        };
        self.store.request(action, &self.path, end).await
    }
}

#[async_trait]
impl MultipartUpload for WatchedUpload {
    fn put_part(&mut self, data: PutPayload) -> UploadPart {
        let (store, path) = (self.store.clone(), self.path.clone());
        store.uploads.part_sizes.lock().push(data.content_length());
        let part = self.inner.put_part(data);
        Box::pin(async move {
            let uploads = &store.uploads;
            let now = uploads.parts_now.fetch_add(1, SeqCst) + 1;
            uploads.most_parts_at_once.fetch_max(now, SeqCst);
            let latency = *uploads.part_latency.lock();
            tokio::time::sleep(latency).await;
            uploads.parts_now.fetch_sub(1, SeqCst);
            store.request("part", &path, part).await
        })
    }

    async fn complete(&mut self) -> Result<PutResult> {
        self.end("complete").await
    }

    async fn abort(&mut self) -> Result<()> {
        self.end("abort").await.map(drop)
    }
}

impl fmt::Debug for WatchedStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("WatchedStore")
    }
}

impl fmt::Display for WatchedStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}
