//! A scratch directory or bucket. Each file in it holds one "row": a word, padded with spaces.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, LazyLock};
use std::{fs, io};

use bytes::Bytes;
use futures::TryStreamExt;
use object_store::path::Path;
use object_store::{ObjectStore, ObjectStoreExt};
use tempfile::TempDir;
use tokio::runtime::{Builder, Handle, Runtime};

use super::faults::{Faults, watch};
use super::watched_store::WatchedStore;
use crate::store::layout::{join, parent};
use crate::store::*;

pub const MIB: usize = 1 << 20;
/// A row that makes a file of two upload parts.
pub const LARGE: &str = "large";

pub fn runtime() -> &'static Handle {
    static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| {
        let mut builder = Builder::new_multi_thread();
        builder.worker_threads(2).enable_time().build().unwrap()
    });
    RUNTIME.handle()
}

pub struct MemoryHolder {
    pub transfer_budget: usize,
}

impl Holder for MemoryHolder {
    fn hold(&self, parts: &[Bytes]) -> io::Result<Box<dyn Held>> {
        Ok(Box::new(Bytes::from(parts.concat())))
    }

    fn transfer_budget(&self) -> usize {
        self.transfer_budget
    }
}

impl Held for Bytes {
    fn load(&self) -> io::Result<Bytes> {
        Ok(self.clone())
    }
}

#[derive(Clone)]
pub struct Site {
    directory: Option<Arc<TempDir>>,
    pub store: WatchedStore,
}

pub const BOTH: [fn() -> Site; 2] = [Site::local, Site::bucket];

impl Site {
    pub fn local() -> Self {
        let scratch = std::env::temp_dir().canonicalize().unwrap();
        let site = Self {
            directory: Some(Arc::new(TempDir::new_in(scratch).unwrap())),
            store: WatchedStore::default(),
        };
        watch(&site.path(""), &site.store.faults);
        site
    }

    pub fn bucket() -> Self {
        Self {
            directory: None,
            store: WatchedStore::default(),
        }
    }

    pub fn is_local(&self) -> bool {
        self.directory.is_some()
    }

    pub fn faults(&self) -> &Faults {
        &self.store.faults
    }

    pub fn open_uploads(&self) -> usize {
        self.store.uploads.open.load(SeqCst)
    }

    pub fn path(&self, path: &str) -> PathBuf {
        self.directory.as_ref().unwrap().path().join(path)
    }

    /// An append, keyed by `k`, or to one file if `path` ends in `.parquet`.
    pub fn job(&self, path: &str) -> Job {
        let single_file = path.ends_with(".parquet");
        let full = match self.is_local() {
            true => self.path(path).to_str().unwrap().to_owned(),
            false => path.to_owned(),
        };
        Job {
            target: Target {
                store: Arc::new(self.store.clone()),
                path: Path::parse(full).unwrap(),
                local: self.is_local(),
                single_file,
                key_names: Vec::from_iter((!single_file).then(|| "k".to_owned())),
            },
            settings: Settings {
                write_mode: WriteMode::Append,
                write_id: None,
                sync: true,
                max_open_files: None,
            },
            transfer_budget: 256 * MIB,
        }
    }

    pub fn put(&self, path: &str, contents: &str) {
        if self.is_local() {
            fs::create_dir_all(self.path(parent(path))).unwrap();
            fs::write(self.path(path), contents).unwrap();
        } else {
            let path = Path::parse(path).unwrap();
            let put = self.store.inner.put(&path, contents.to_owned().into());
            runtime().block_on(put).unwrap();
        }
    }

    /// Every file's contents. Directories and links are listed too, with none.
    pub fn files(&self) -> BTreeMap<String, Bytes> {
        let mut files = BTreeMap::new();
        if self.is_local() {
            let mut directories = vec![String::new()];
            while let Some(directory) = directories.pop() {
                for entry in fs::read_dir(self.path(&directory)).unwrap() {
                    let entry = entry.unwrap();
                    let path = join(&directory, &entry.file_name().to_string_lossy());
                    let kind = entry.file_type().unwrap();
                    directories.extend(kind.is_dir().then(|| path.clone()));
                    let contents = kind.is_file().then(|| fs::read(entry.path()).unwrap());
                    files.insert(path, contents.unwrap_or_default().into());
                }
            }
            return files;
        }
        let store = &self.store.inner;
        runtime().block_on(async {
            for object in store.list(None).try_collect::<Vec<_>>().await.unwrap() {
                let contents = store.get(&object.location).await.unwrap().bytes().await;
                files.insert(object.location.to_string(), contents.unwrap());
            }
        });
        files
    }

    /// `directory:row` for each Parquet file outside the hidden siblings, sorted.
    pub fn rows(&self) -> Vec<String> {
        let is_sibling = |level: &str| level.ends_with(".staging") && level != ".staging";
        let mut rows = Vec::new();
        for (path, contents) in self.files() {
            if path.ends_with(".parquet") && !path.split('/').any(is_sibling) {
                let row = String::from_utf8_lossy(&contents[..contents.len().min(32)]);
                rows.push(format!("{}:{}", parent(&path), row.trim_end()));
            }
        }
        rows.sort();
        rows
    }

    pub fn leftovers(&self) -> Vec<String> {
        let paths = self.files().into_keys();
        paths.filter(|path| path.contains(".staging")).collect()
    }

    #[track_caller]
    pub fn assert_only(&self, rows: &[&str]) {
        assert_eq!(self.rows(), rows, "local: {}", self.is_local());
        assert_eq!(self.leftovers(), [""; 0]);
        assert_eq!(self.open_uploads(), 0);
    }
}

#[derive(Clone)]
pub struct Job {
    pub target: Target,
    pub settings: Settings,
    pub transfer_budget: usize,
}

/// A directory and a row for each file.
pub type Rows<'a> = &'a [(&'a str, &'a str)];

impl Job {
    pub fn mode(mut self, mode: WriteMode) -> Self {
        self.settings.write_mode = mode;
        self
    }

    pub fn id(mut self, id: &str) -> Self {
        self.settings.write_id = Some(id.to_owned());
        self
    }

    pub fn keys(mut self, keys: &[&str]) -> Self {
        self.target.key_names = keys.iter().map(|key| key.to_string()).collect();
        self
    }

    pub fn begin(&self) -> io::Result<Staging> {
        let transfer_budget = self.transfer_budget;
        let holder = Arc::new(MemoryHolder { transfer_budget });
        let (target, settings) = (self.target.clone(), self.settings.clone());
        Staging::begin(target, settings, holder, runtime().clone())
    }

    pub fn stage(&self, rows: Rows) -> io::Result<(Staging, Vec<SealedFile>)> {
        let staging = self.begin()?;
        let mut files = Vec::new();
        for (position, (directory, row)) in rows.iter().enumerate() {
            let index = rows[..position].iter().filter(|it| it.0 == *directory);
            let mut file = staging.create(directory, index.count() as u32)?;
            file.append(&[row.to_string().into()])?;
            let padding = if *row == LARGE { 8 * MIB } else { 1 };
            files.push(file.finish(&[vec![b' '; padding].into()])?);
        }
        Ok((staging, files))
    }

    pub fn write(&self, rows: Rows) -> io::Result<()> {
        let (staging, files) = self.stage(rows)?;
        staging.commit(files)
    }

    pub fn settle(&self) -> io::Result<()> {
        settle(&self.target, runtime())
    }

    pub fn clear_dead_writes(&self) -> usize {
        clear_dead_writes(&self.target, runtime()).unwrap()
    }
}

#[track_caller]
pub fn assert_fails<T>(result: io::Result<T>, words: &str) {
    let message = result.err().expect("this should fail").to_string();
    assert!(message.contains(words), "{message:?} lacks {words:?}");
}
