//! The command line. Every flag of datafusion-cli keeps its name and its default.

use std::env;
use std::num::NonZeroUsize;
use std::path::PathBuf;

use clap::Parser;
use clap::builder::NonEmptyStringValueParser;
use datafusion_cli::object_storage::instrumented::InstrumentedObjectStoreMode;
use datafusion_cli::object_storage::is_stdin_location;
use datafusion_cli::pool_type::PoolType;
use datafusion_cli::print_format::PrintFormat;
use datafusion_cli::print_options::MaxRows;

/// A SQL shell for Apache DataFusion that writes Parquet on the GPU, or on the CPU without one
#[derive(Debug, Parser)]
#[command(version)]
pub struct Args {
    /// Run these statements and exit
    #[arg(short, long, num_args = 0.., value_name = "SQL", value_parser = NonEmptyStringValueParser::new())]
    pub command: Vec<String>,

    /// Run these files, then any --command, and exit
    #[arg(short, long, num_args = 0..)]
    pub file: Vec<PathBuf>,

    /// Run these files before the prompt, in place of ~/.datafusionrc
    #[arg(short, long, num_args = 0.., value_name = "FILE", conflicts_with = "file")]
    pub rc: Option<Vec<PathBuf>>,

    /// The directory that paths in SQL are relative to
    #[arg(short = 'p', long, value_name = "DIRECTORY")]
    pub data_path: Option<PathBuf>,

    /// Rows in a batch
    #[arg(short, long, value_name = "ROWS")]
    pub batch_size: Option<NonZeroUsize>,

    /// Host memory for queries and writes, such as 10g or "512 MiB" [default: no limit]
    #[arg(short, long, value_name = "SIZE", value_parser = parse_bytes)]
    pub memory_limit: Option<u64>,

    /// How operators share --memory-limit: greedy or fair
    #[arg(long, value_name = "TYPE", default_value_t = PoolType::Greedy)]
    pub mem_pool_type: PoolType,

    /// How many of the largest consumers an out-of-memory error names; 0 turns tracking off
    #[arg(long, value_name = "COUNT", default_value_t = 3)]
    pub top_memory_consumers: usize,

    /// Disk space for spilling, such as 10g [default: DataFusion's]
    #[arg(short, long, value_name = "SIZE", value_parser = parse_bytes)]
    pub disk_limit: Option<u64>,

    /// How results are printed
    #[arg(long, value_enum, default_value_t = PrintFormat::Automatic)]
    pub format: PrintFormat,

    /// The most rows that a table shows, or inf
    #[arg(long, value_name = "ROWS", default_value = "40")]
    pub maxrows: MaxRows,

    /// Print only results, warnings and errors
    #[arg(short, long)]
    pub quiet: bool,

    /// Highlight SQL at the prompt
    #[arg(long)]
    pub color: bool,

    /// Report object store requests: disabled, summary or trace
    #[arg(long, value_name = "MODE", default_value_t = InstrumentedObjectStoreMode::Disabled)]
    pub object_store_profiling: InstrumentedObjectStoreMode,

    /// List the usable GPUs and exit, or fail with the reason why there is none
    #[arg(long, conflicts_with_all = ["command", "file"])]
    pub gpu_info: bool,
}

impl Args {
    /// Whether statements come from standard input, typed or piped.
    pub fn is_repl(&self) -> bool {
        self.command.is_empty() && self.file.is_empty()
    }

    pub fn stdin_carries_sql(&self) -> bool {
        self.is_repl()
            || self
                .file
                .iter()
                .filter_map(|path| path.to_str())
                .any(is_stdin_location)
    }

    /// The files that run before anything else.
    pub fn scripts(&self) -> Vec<PathBuf> {
        if !self.is_repl() {
            return self.file.clone();
        }
        self.rc.clone().unwrap_or_else(|| {
            let default = env::home_dir().map(|home| home.join(".datafusionrc"));
            default.into_iter().filter(|path| path.exists()).collect()
        })
    }
}

/// Reads a size as people type it.
pub fn parse_bytes(text: &str) -> Result<u64, String> {
    parse_size::Config::new()
        .with_binary()
        .parse_size(text)
        .map_err(|error| format!("{error}; a size looks like 10g, 512MiB or 1048576"))
}
