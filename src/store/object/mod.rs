//! The back end for object stores.

mod claim;
mod stage;
mod task;
mod upload;

use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::time::SystemTime;

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, future, stream};
use object_store::path::Path;
use object_store::{Error, ObjectMeta, ObjectStore, ObjectStoreExt, PutMode, PutPayload};
use tokio::runtime::Handle;

pub(super) use self::stage::ObjectStage;
use self::task::Task;
use super::backend::{Backend, Claim, Entry, Kind, OwnerContents, PathTest, Status};
use super::layout::{below, is_key_directory, name};
use super::{Target, invalid_input};

/// The most objects that a search for one data file looks at.
const SEARCH_LIMIT: usize = 10_000;

#[derive(Clone)]
pub(super) struct ObjectBackend {
    store: Arc<dyn ObjectStore>,
    runtime: Handle,
}

impl ObjectBackend {
    pub fn new(target: &Target, runtime: Handle) -> Self {
        let store = Arc::clone(&target.store);
        Self { store, runtime }
    }

    /// Runs a request about `path` and waits for its answer.
    fn request<T, F>(
        &self,
        action: &'static str,
        path: &str,
        send: impl FnOnce(Arc<dyn ObjectStore>, Path) -> F,
    ) -> io::Result<T>
    where
        T: Send + 'static,
        F: Future<Output = Result<T, Error>> + Send + 'static,
    {
        let request = send(Arc::clone(&self.store), parse(path)?);
        Task::spawn(&self.runtime, action, path, request).wait()
    }

    fn put(&self, path: &str, payload: PutPayload, mode: PutMode) -> io::Result<()> {
        self.request("write", path, |store, path| async move {
            store.put_opts(&path, payload, mode.into()).await.map(drop)
        })
    }

    /// Fails as `AlreadyExists`. Stores without conditional writes leave a gap between the look
    /// and the write.
    fn put_new(&self, path: &str, payload: PutPayload) -> io::Result<()> {
        match self.put(path, payload.clone(), PutMode::Create) {
            Err(error) if error.kind() == ErrorKind::Unsupported => {
                self.check_absent(path)?;
                self.put(path, payload, PutMode::Overwrite)
            }
            written => written,
        }
    }

    fn check_absent(&self, path: &str) -> io::Result<()> {
        let taken = || io::Error::new(ErrorKind::AlreadyExists, format!("{path} already exists"));
        self.status(path)?.map_or(Ok(()), |_| Err(taken()))
    }
}

impl Backend for ObjectBackend {
    fn show(&self, path: &str) -> String {
        if path.is_empty() { "/" } else { path }.to_owned()
    }

    fn list(&self, directory: &str) -> io::Result<Vec<String>> {
        let entries = self.walk(directory, &|_| false)?;
        Ok(entries.into_iter().map(|entry| entry.path).collect())
    }

    fn walk(&self, directory: &str, _enter: PathTest) -> io::Result<Vec<Entry>> {
        let objects = self.request("list", directory, |store, path| {
            store.list(Some(&path)).try_collect::<Vec<_>>()
        });
        let objects = if_present(objects)?.unwrap_or_default();
        let entries = objects.iter().map(|object| entry_of(directory, object));
        Ok(entries.filter(|entry| !entry.path.is_empty()).collect())
    }

    fn find(
        &self,
        directory: &str,
        _enter: PathTest,
        wanted: PathTest,
    ) -> io::Result<Option<(String, u64)>> {
        let mut listing = self.store.list(Some(&parse(directory)?));
        for _ in 0..SEARCH_LIMIT {
            let next = self.request("list", directory, |_, _| async move {
                Ok(listing.try_next().await?.map(|object| (object, listing)))
            });
            let Some((object, rest)) = if_present(next)?.flatten() else {
                break;
            };
            let path = below(directory, object.location.as_ref());
            if object.size > 0 && wanted(path) {
                return Ok(Some((path.to_owned(), object.size)));
            }
            listing = rest;
        }
        Ok(None)
    }

    fn status(&self, path: &str) -> io::Result<Option<Status>> {
        let object = self.request("examine", path, |store, path| async move {
            store.head(&path).await
        });
        Ok(if_present(object)?.map(|object| Status {
            kind: Kind::File,
            size: object.size,
            modified: object.last_modified.into(),
        }))
    }

    fn read(&self, path: &str) -> io::Result<Option<(Bytes, SystemTime)>> {
        if_present(self.request("read", path, |store, path| async move {
            let object = store.get(&path).await?;
            let modified = object.meta.last_modified.into();
            Ok((object.bytes().await?, modified))
        }))
    }

    fn create(&self, path: &str, contents: Bytes) -> io::Result<bool> {
        match self.put_new(path, contents.into()) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(false),
            created => created.map(|()| true),
        }
    }

    fn remove(&self, paths: &[String]) -> io::Result<()> {
        let what = match paths {
            [] => return Ok(()),
            [path] => path.clone(),
            [first, rest @ ..] => format!("{first} and {} more", rest.len()),
        };
        let locations = paths.iter().map(|path| parse(path).map(Ok));
        let locations = stream::iter(locations.collect::<io::Result<Vec<_>>>()?).boxed();
        let store = Arc::clone(&self.store);
        // Read to the end even after an error, so that as much as possible is removed.
        let removal = async move {
            let keep_first_error = |first: Result<(), Error>, next| match next {
                Ok(_) | Err(Error::NotFound { .. }) => future::ready(first),
                Err(error) => future::ready(first.and(Err(error))),
            };
            let results = store.delete_stream(locations);
            results.fold(Ok(()), keep_first_error).await
        };
        Task::spawn(&self.runtime, "remove", &what, removal).wait()
    }

    fn claim(&self, path: &str, contents: OwnerContents) -> io::Result<Box<dyn Claim>> {
        claim::claim(self, path, contents)
    }

    fn is_claimed(&self, path: &str, witness: &str) -> Option<bool> {
        claim::is_claimed(path, witness)
    }
}

/// The text is escaped already, and stays as it is.
fn parse(path: &str) -> io::Result<Path> {
    Path::parse(path).map_err(|error| invalid_input(error.to_string()))
}

fn entry_of(directory: &str, object: &ObjectMeta) -> Entry {
    let path = below(directory, object.location.as_ref()).to_owned();
    // Consoles and some writers mark a directory with an empty object.
    let is_marker = object.size == 0 && is_key_directory(name(&path));
    let kind = match is_marker && !path.ends_with(".parquet") {
        true => Kind::Directory,
        false => Kind::File,
    };
    Entry { path, kind }
}

fn if_present<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}
