//! The `gpu.*` options: one definition for SET, a statement's OPTIONS and Rust.

use std::any::Any;
use std::path::PathBuf;

use datafusion::common::config::{ConfigEntry, ConfigExtension, ExtensionOptions};
use datafusion::common::{Result, config_datafusion_err, config_err};

use crate::store::WriteMode;

/// What orders and encodes the rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Engine {
    /// The GPU where there is one and the input is large enough, else the CPU.
    Auto,
    /// The GPU, or an error that says why not.
    Gpu,
    /// The CPU engine.
    Cpu,
    /// DataFusion's own writer: the plugin steps aside.
    DataFusion,
}

/// How floats are laid out in a page.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FloatEncoding {
    /// Value after value. Every reader takes it.
    Plain,
    /// Byte plane after byte plane: about 10% smaller for float32 embeddings under zstd.
    ByteStreamSplit,
}

/// One way of typing values.
trait Syntax<T> {
    fn accepted(&self) -> String;
    fn parse(&self, text: &str) -> Option<T>;
    fn show(&self, value: &T) -> Option<String>;
}

struct OneOf<T: 'static>(&'static [(&'static str, T)]);

impl<T: Copy + PartialEq> Syntax<T> for OneOf<T> {
    fn accepted(&self) -> String {
        let names: Vec<_> = self.0.iter().map(|(name, _)| *name).collect();
        format!("one of {}", names.join(", "))
    }

    fn parse(&self, text: &str) -> Option<T> {
        let text = text.to_lowercase().replace(['-', ' '], "_");
        self.0
            .iter()
            .find(|(name, _)| *name == text)
            .map(|(_, value)| *value)
    }

    fn show(&self, value: &T) -> Option<String> {
        self.0
            .iter()
            .find(|(_, known)| known == value)
            .map(|(name, _)| name.to_string())
    }
}

struct Parsed<T> {
    accepted: &'static str,
    parse: fn(&str) -> Option<T>,
    show: fn(&T) -> String,
}

impl<T> Syntax<T> for Parsed<T> {
    fn accepted(&self) -> String {
        self.accepted.to_string()
    }

    fn parse(&self, text: &str) -> Option<T> {
        (self.parse)(text)
    }

    fn show(&self, value: &T) -> Option<String> {
        Some((self.show)(value))
    }
}

/// An empty value, or NULL, unsets the option.
struct Optional<S>(S);

impl<T, S: Syntax<T>> Syntax<Option<T>> for Optional<S> {
    fn accepted(&self) -> String {
        format!("{}; or '' for the default", self.0.accepted())
    }

    fn parse(&self, text: &str) -> Option<Option<T>> {
        if text.is_empty() || text.eq_ignore_ascii_case("null") {
            return Some(None);
        }
        self.0.parse(text).map(Some)
    }

    fn show(&self, value: &Option<T>) -> Option<String> {
        self.0.show(value.as_ref()?)
    }
}

const ENGINE: OneOf<Engine> = OneOf(&[
    ("auto", Engine::Auto),
    ("gpu", Engine::Gpu),
    ("cpu", Engine::Cpu),
    ("datafusion", Engine::DataFusion),
]);
const WRITE_MODE: OneOf<WriteMode> = OneOf(&[
    ("append", WriteMode::Append),
    ("overwrite", WriteMode::Overwrite),
    ("overwrite_partitions", WriteMode::OverwritePartitions),
    ("error_if_exists", WriteMode::ErrorIfExists),
]);
const FLOAT_ENCODING: OneOf<FloatEncoding> = OneOf(&[
    ("plain", FloatEncoding::Plain),
    ("byte_stream_split", FloatEncoding::ByteStreamSplit),
]);
const FLAG: OneOf<bool> = OneOf(&[
    ("true", true),
    ("false", false),
    ("on", true),
    ("off", false),
    ("yes", true),
    ("no", false),
    ("1", true),
    ("0", false),
]);
const SIZE: Parsed<usize> = Parsed {
    accepted: "a size such as 512MB, '512 MiB', 1g or 1048576",
    parse: |text| {
        parse_size::Config::new()
            .with_binary()
            .parse_size(text)
            .ok()?
            .try_into()
            .ok()
    },
    show: usize::to_string,
};
const COUNT: Parsed<usize> = Parsed {
    accepted: "a whole number above 0",
    parse: |text| {
        text.replace('_', "")
            .parse()
            .ok()
            .filter(|count| *count > 0)
    },
    show: usize::to_string,
};
const ORDINALS: Parsed<Vec<usize>> = Parsed {
    accepted: "device ordinals such as 0 or '0,1'",
    parse: |text| {
        text.split(',')
            .map(|ordinal| ordinal.trim().parse().ok())
            .collect()
    },
    show: |ordinals| {
        ordinals
            .iter()
            .map(usize::to_string)
            .collect::<Vec<_>>()
            .join(",")
    },
};
const NAME: Parsed<String> = Parsed {
    accepted: "1 to 64 letters, digits, '_' and '-'",
    parse: |text| {
        let allowed = |c: char| c.is_ascii_alphanumeric() || c == '_' || c == '-';
        ((1..=64).contains(&text.len()) && text.chars().all(allowed)).then(|| text.to_string())
    },
    show: String::clone,
};
const DIRECTORY: Parsed<PathBuf> = Parsed {
    accepted: "a directory that exists",
    parse: |text| Some(PathBuf::from(text)).filter(|path| path.is_dir()),
    show: |path| path.display().to_string(),
};

macro_rules! options {
    ($(#[doc = $doc:literal] $name:ident: $type:ty = $default:expr, $syntax:expr;)*) => {
        /// The `gpu.*` options as typed fields.
        ///
        /// ```
        /// use datafusion::prelude::SessionConfig;
        /// use datafusion_gpu_sink::{Engine, GpuOptions};
        ///
        /// let mut options = GpuOptions::default();
        /// options.engine = Engine::Cpu;
        /// options.set("max_file_size", "256 MiB")?;
        /// assert_eq!(options.max_file_size, 256 << 20);
        /// let config = SessionConfig::new().with_option_extension(options);
        /// # Ok::<(), datafusion::error::DataFusionError>(())
        /// ```
        #[derive(Clone, Debug, PartialEq)]
        #[non_exhaustive]
        pub struct GpuOptions {
            $(#[doc = $doc] pub $name: $type,)*
        }

        impl Default for GpuOptions {
            fn default() -> Self {
                Self { $($name: $default,)* }
            }
        }

        impl GpuOptions {
            pub(crate) const NAMES: &[&str] = &[$(stringify!($name)),*];

            /// Sets an option from text, by its name with or without `gpu.`.
            pub fn set(&mut self, name: &str, value: &str) -> Result<()> {
                match bare_name(name).as_str() {
                    $(name @ stringify!($name) => self.$name = parse(name, value, &$syntax)?,)*
                    name => return config_err!(
                        "unknown option gpu.{name}; the options are {}",
                        [$(concat!("gpu.", stringify!($name))),*].join(", ")
                    ),
                }
                Ok(())
            }

            fn list(&self) -> Vec<ConfigEntry> {
                vec![$(ConfigEntry {
                    key: concat!("gpu.", stringify!($name)).to_string(),
                    value: $syntax.show(&self.$name),
                    description: $doc.trim_ascii(),
                }),*]
            }
        }
    };
}

options! {
    /// What orders and encodes the rows: auto, gpu, cpu or datafusion.
    engine: Engine = Engine::Auto, ENGINE;
    /// The ordinals of the devices to use, among which the keys are dealt.
    devices: Vec<usize> = vec![0], ORDINALS;
    /// A hard cap on device bytes. Unset, half of what is free.
    memory_limit: Option<usize> = None, Optional(SIZE);
    /// Under auto, an input of fewer bytes than this stays on the CPU.
    min_input_size: usize = 256 << 20, SIZE;
    /// Whether a write decodes the Parquet files that it reads, or leaves that to DataFusion.
    scan: bool = true, FLAG;
    /// On a cluster, whether each key goes to one task. Unset, unless the keys are few.
shuffle: Option<bool> = None, Optional(FLAG);
/// The most bytes in a file, as stored and with its footer.
    max_file_size: usize = 1 << 30, SIZE;
    /// The most rows in a file.
    max_file_rows: Option<usize> = None, Optional(COUNT);
    /// The most files open at once. Unset, safely under the process's limit.
    max_open_files: Option<usize> = None, Optional(COUNT);
    /// The most distinct partition keys in a write.
    max_keys: usize = 250_000, COUNT;
    /// What happens to data already there: append, overwrite, overwrite_partitions or error_if_exists.
    write_mode: WriteMode = WriteMode::Append, WRITE_MODE;
    /// A name for the write: running it again replaces its earlier files.
    write_id: Option<String> = None, Optional(NAME);
    /// Whether local files reach stable storage before they are published.
    sync: bool = true, FLAG;
    /// Where waiting pages and sorted runs spill. Unset, where DataFusion spills.
    spill_dir: Option<PathBuf> = None, Optional(DIRECTORY);
    /// Whether the result has a row for each file instead of the count.
    return_files: bool = false, FLAG;
    /// How floats are laid out in a page: plain or byte_stream_split.
    float_encoding: FloatEncoding = FloatEncoding::Plain, FLOAT_ENCODING;
}

fn bare_name(name: &str) -> String {
    let name = name.trim().to_lowercase();
    name.trim_prefix("gpu.").to_string()
}

fn parse<T>(name: &str, value: &str, syntax: &impl Syntax<T>) -> Result<T> {
    syntax.parse(value.trim()).ok_or_else(|| {
        config_datafusion_err!(
            "gpu.{name} cannot be '{value}': it takes {}",
            syntax.accepted()
        )
    })
}

pub(crate) fn parse_flag(name: &str, value: &str) -> Result<bool> {
    FLAG.parse(value.trim())
        .ok_or_else(|| config_datafusion_err!("{name} cannot be '{value}': it takes true or false"))
}

impl GpuOptions {
    pub(crate) fn has(name: &str) -> bool {
        Self::NAMES.contains(&bare_name(name).as_str())
    }

    /// Holds values assigned in Rust to the rules for values that are typed.
    pub(crate) fn validate(&self) -> Result<()> {
        let mut parsed = Self::default();
        for entry in self.list() {
            entry
                .value
                .map_or(Ok(()), |value| parsed.set(&entry.key, &value))?;
        }
        Ok(())
    }
}

/// The options in a statement's OPTIONS, which are only checked here: the planner reads them.
#[derive(Clone, Debug)]
pub(crate) struct StatementOptions;

macro_rules! extension {
    ($type:ty, $set:expr, $entries:expr) => {
        impl ConfigExtension for $type {
            const PREFIX: &'static str = "gpu";
        }

        impl ExtensionOptions for $type {
            fn as_any(&self) -> &dyn Any {
                self
            }

            fn as_any_mut(&mut self) -> &mut dyn Any {
                self
            }

            fn cloned(&self) -> Box<dyn ExtensionOptions> {
                Box::new(self.clone())
            }

            fn set(&mut self, key: &str, value: &str) -> Result<()> {
                $set(self, key, value)
            }

            fn entries(&self) -> Vec<ConfigEntry> {
                $entries(self)
            }
        }
    };
}

extension!(GpuOptions, set_for_session, GpuOptions::list);
extension!(
    StatementOptions,
    |_, key, value| GpuOptions::default().set(key, value),
    |_| Vec::new()
);

fn set_for_session(options: &mut GpuOptions, key: &str, value: &str) -> Result<()> {
    match bare_name(key).as_str() {
        name @ ("write_mode" | "write_id") => config_err!(
            "gpu.{name} cannot be SET, since later statements would delete data; \
             give it to one statement: OPTIONS ('gpu.{name}' '{value}')"
        ),
        _ => options.set(key, value),
    }
}
