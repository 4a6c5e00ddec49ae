//! What a caller asks for.

use std::str::FromStr;

use datafusion::common::{DataFusionError, Result, ScalarValue, plan_err};

use super::{DType, Share};

/// The columns and values of one partition key, outermost directory first.
pub type PartitionKey = Vec<(String, ScalarValue)>;

/// How files hold their rows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum FileFormat {
    /// Binary if [`LoadOptions::last_dim`] is given and no file is named as Parquet; else Parquet.
    #[default]
    Auto,
    /// Parquet.
    Parquet,
    /// Rows of little-endian elements of the tensor's dtype, with no header.
    Binary,
}

impl FromStr for FileFormat {
    type Err = DataFusionError;

    fn from_str(text: &str) -> Result<Self> {
        match text.trim().to_ascii_lowercase().as_str() {
            "auto" => Ok(Self::Auto),
            "parquet" => Ok(Self::Parquet),
            "binary" | "bin" | "raw" => Ok(Self::Binary),
            _ => plan_err!("'{text}' is not a file format; use auto, parquet or binary"),
        }
    }
}

/// What to load, and as what.
#[derive(Clone, Debug)]
pub struct LoadOptions {
    /// The type of the tensor's elements.
    pub dtype: DType,
    /// One list column, or numeric columns in the tensor's order. Files of one column need none.
    pub columns: Vec<String>,
    /// Fail, instead of converting with a warning, where a column is not of `dtype`.
    pub strict: bool,
    /// The shape that all ranks' rows together must have. `None` stands for any size.
    pub expected_shape: Option<Vec<Option<usize>>>,
    /// The elements in a row. Binary files need it, and 1 makes one scalar column (N, 1).
    pub last_dim: Option<usize>,
    /// The rows that this caller gets.
    pub share: Share,
    /// Load only these keys of a partitioned dataset, in this order.
    pub keys: Option<Vec<PartitionKey>>,
    /// How the files hold their rows.
    pub format: FileFormat,
    /// The GPU on which the tensor is allocated, or else the host.
    pub device: Option<usize>,
    /// The threads that read and decode, or else one a core.
    pub threads: Option<usize>,
}

impl LoadOptions {
    /// All rows of the files' only column, into host memory.
    pub fn new(dtype: DType) -> Self {
        Self {
            dtype,
            columns: Vec::new(),
            strict: false,
            expected_shape: None,
            last_dim: None,
            share: Share::All,
            keys: None,
            format: FileFormat::Auto,
            device: None,
            threads: None,
        }
    }

    /// The elements in a row, if the caller has said.
    pub(super) fn stated_width(&self) -> Option<usize> {
        self.last_dim.or(match self.expected_shape.as_deref() {
            Some([_, width]) => *width,
            _ => None,
        })
    }

    pub(super) fn check(&self) -> Result<()> {
        if self.stated_width() == Some(0) {
            return plan_err!("the last dimension must be at least 1");
        }
        if self.threads == Some(0) {
            return plan_err!("threads must be at least 1");
        }
        self.share.check()
    }
}
