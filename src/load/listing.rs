//! Turns paths, directories, globs and keys into files, in an order that every rank agrees on.

use std::collections::HashSet;
use std::sync::Arc;

use datafusion::common::{DataFusionError, Result, plan_datafusion_err, plan_err};
use datafusion::execution::object_store::ObjectStoreUrl;
use datafusion::execution::runtime_env::RuntimeEnv;
use futures::{FutureExt, StreamExt, TryStreamExt, stream};
use glob::{MatchOptions, Pattern};
use object_store::path::Path;
use object_store::{ObjectMeta, ObjectStore, ObjectStoreExt};

use super::file::{File, Store};
use super::{CONCURRENT_REQUESTS, PartitionKey};
use crate::sink::directory_name;

pub async fn list(paths: Vec<String>, runtime: &RuntimeEnv) -> Result<Vec<File>> {
    let listings = paths.into_iter().map(|text| {
        async move {
            let files = Place::parse(&text, runtime)?.files().await?;
            if files.is_empty() {
                return plan_err!("no files found at '{text}'");
            }
            Ok(files)
        }
        .boxed()
    });
    let listings = stream::iter(listings).buffered(CONCURRENT_REQUESTS);
    listings.boxed().try_concat().await
}

/// Lists each key's directory under each of `roots`, and nothing else.
pub async fn list_keys(
    roots: &[String],
    keys: &[PartitionKey],
    runtime: &RuntimeEnv,
) -> Result<Vec<File>> {
    let places = roots.iter().map(|root| Place::parse(root, runtime));
    let places = places.collect::<Result<Vec<_>>>()?;
    let (mut directories, mut seen) = (Vec::new(), HashSet::new());
    for (index, key) in keys.iter().enumerate() {
        let names = key
            .iter()
            .map(|(column, value)| directory_name(column, value));
        let directory = names.collect::<Result<Vec<_>>>()?.join("/");
        if directory.is_empty() {
            return plan_err!("a key needs at least one column and its value");
        }
        for place in &places {
            directories.push((
                index,
                place.at(parse(&format!("{}/{directory}", place.path))?),
            ));
        }
        if let Some(twice) = seen.replace(directory) {
            return plan_err!("the key {twice} is chosen twice");
        }
    }
    let Some(first) = directories.first().map(|(_, place)| place.name()) else {
        return plan_err!("the list of keys is empty");
    };
    let listings = stream::iter(directories).map(|(key, place)| async move {
        let files = place.directory().await?.into_iter();
        Ok::<Vec<_>, DataFusionError>(files.map(|file| File { key, ..file }).collect())
    });
    let files = listings
        .buffered(CONCURRENT_REQUESTS)
        .boxed()
        .try_concat()
        .await?;
    if files.is_empty() {
        return plan_err!("none of the chosen keys has files; the first would be in {first}");
    }
    Ok(files)
}

struct Place {
    store: Arc<Store>,
    path: Path,
}

impl Place {
    fn parse(text: &str, runtime: &RuntimeEnv) -> Result<Self> {
        let is_scheme = |scheme: &str| !scheme.contains('/');
        let invalid = |error: &dyn std::fmt::Display| {
            plan_datafusion_err!("'{text}' is not a usable path: {error}")
        };
        // Split by hand, since a URL parser would end the path at a `?` or a `#`.
        let (url, prefix, path) = match text
            .split_once("://")
            .filter(|(scheme, _)| is_scheme(scheme))
        {
            Some((scheme, rest)) => {
                let (host, path) = rest.split_once('/').unwrap_or((rest, ""));
                let prefix = format!("{scheme}://{host}/");
                (
                    ObjectStoreUrl::parse(&prefix)?,
                    prefix,
                    Path::from_url_path(path),
                )
            }
            None => {
                let path = resolve(text).map_err(|error| invalid(&error))?;
                (
                    ObjectStoreUrl::local_filesystem(),
                    "/".into(),
                    Path::from_absolute_path(path),
                )
            }
        };
        let is_local = url == ObjectStoreUrl::local_filesystem();
        let objects = runtime.object_store(url)?;
        Ok(Self {
            store: Arc::new(Store {
                objects,
                prefix,
                is_local,
            }),
            path: path.map_err(|error| invalid(&error))?,
        })
    }

    fn name(&self) -> String {
        format!("{}{}", self.store.prefix, self.path)
    }

    fn at(&self, path: Path) -> Self {
        Self {
            store: Arc::clone(&self.store),
            path,
        }
    }

    fn file(&self, object: ObjectMeta, is_incidental: bool) -> File {
        File {
            store: Arc::clone(&self.store),
            location: object.location,
            size: object.size,
            is_incidental,
            key: 0,
        }
    }

    /// A name is a pattern only where nothing has that very name.
    async fn files(&self) -> Result<Vec<File>> {
        if !self.path.as_ref().is_empty() {
            match self.store.objects.head(&self.path).await {
                // Some stores keep an empty object for each directory.
                Ok(object) if object.size == 0 && !self.directory().await?.is_empty() => {}
                Ok(object) => return Ok(vec![self.file(object, false)]),
                Err(object_store::Error::NotFound { .. }) => {}
                Err(error) => return Err(DataFusionError::from(error).context(self.name())),
            }
        }
        let mut files = self.directory().await?;
        let names: Vec<_> = self.path.as_ref().split('/').collect();
        for depth in (0..names.len()).rev() {
            if files.is_empty() && names[depth].contains(['*', '?', '[']) {
                let root = self.at(parse(&names[..depth].join("/"))?);
                files = root.matching(&names[depth..].join("/")).await?;
            }
        }
        Ok(files)
    }

    /// The visible files at any depth.
    async fn directory(&self) -> Result<Vec<File>> {
        let mut objects = self.store.objects.list(Some(&self.path));
        let mut files = Vec::new();
        while let Some(object) = objects.try_next().await? {
            if is_visible(self.below(&object.location)) {
                files.push(self.file(object, true));
            }
        }
        Ok(sorted(files))
    }

    /// The files that match, and those in directories that do.
    async fn matching(&self, text: &str) -> Result<Vec<File>> {
        let pattern = Pattern::new(text).map_err(|error| {
            plan_datafusion_err!(
                "nothing is named '{text}' in {}, and it is no pattern: {}",
                self.name(),
                error.msg
            )
        })?;
        let by_level = MatchOptions {
            require_literal_separator: true,
            ..MatchOptions::new()
        };
        let matches = |path: &str| is_visible(path) && pattern.matches_with(path, by_level);
        let mut files = Vec::new();
        if text.contains('/') || text == "**" {
            files = self.directory().await?;
        } else {
            // Directories that cannot match may be huge, or unreadable.
            let level = self
                .store
                .objects
                .list_with_delimiter(Some(&self.path))
                .await?;
            files.extend(
                level
                    .objects
                    .into_iter()
                    .map(|object| self.file(object, true)),
            );
            for directory in level.common_prefixes {
                if matches(self.below(&directory)) {
                    files.extend(self.at(directory).directory().await?);
                }
            }
        }
        files.retain_mut(|file| {
            let path = self.below(&file.location);
            file.is_incidental = !matches(path);
            !file.is_incidental
                || path
                    .match_indices('/')
                    .any(|(end, _)| matches(&path[..end]))
        });
        Ok(sorted(files))
    }

    fn below<'a>(&self, path: &'a Path) -> &'a str {
        let rest = path.as_ref().strip_prefix(self.path.as_ref());
        rest.unwrap_or_default().trim_start_matches('/')
    }
}

fn parse(path: &str) -> Result<Path> {
    Ok(Path::parse(path).map_err(object_store::Error::from)?)
}

/// An absolute path without `..`, whose last names need not exist.
fn resolve(text: &str) -> std::io::Result<std::path::PathBuf> {
    let path = std::path::absolute(text)?;
    let directory = path
        .ancestors()
        .find(|ancestor| ancestor.is_dir())
        .unwrap_or(&path);
    let rest = path.strip_prefix(directory).expect("it is an ancestor");
    Ok(directory.canonicalize()?.join(rest))
}

/// Staging areas are hidden too. A key's directory may start with `_`, as its column may.
fn is_visible(path: &str) -> bool {
    let is_hidden =
        |name: &str| name.starts_with('.') || name.starts_with('_') && !name.contains('=');
    !path.is_empty() && !path.split('/').any(is_hidden)
}

fn sorted(mut files: Vec<File>) -> Vec<File> {
    files.sort_by_cached_key(|file| (natural_key(file.location.as_ref()), file.location.clone()));
    files
}

/// Bytes that sort as `path` does, a directory at a time and with numbers by their value.
fn natural_key(path: &str) -> Vec<u8> {
    // A run of this many hexadecimal digits is one number, as is the time in our own file names.
    const LONG_ID: usize = 16;
    let mut key = Vec::new();
    let mut rest = path.as_bytes();
    while let Some(&first) = rest.first() {
        let run = |is_digit: fn(&u8) -> bool| rest.iter().take_while(|byte| is_digit(byte)).count();
        let digits = match run(u8::is_ascii_hexdigit) {
            long @ LONG_ID.. => long,
            _ => run(u8::is_ascii_digit),
        };
        if digits == 0 {
            key.push(if first == b'/' { 0 } else { first });
        } else {
            let number = &rest[run(|byte| *byte == b'0')..digits];
            key.push(b'0');
            key.extend((number.len() as u16).to_be_bytes());
            key.extend(number);
        }
        rest = &rest[digits.max(1)..];
    }
    key
}
