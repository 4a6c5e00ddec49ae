//! Works out a tensor's shape from its files, and then fills memory with it.

use std::num::NonZero;
use std::ops::Range;
use std::sync::Arc;

use datafusion::common::{Result, exec_datafusion_err, plan_err};
use datafusion::execution::runtime_env::RuntimeEnv;

use super::columns::Column;
use super::file::File;
use super::share::Selection;
use super::survey::{Survey, keep_loadable, survey_binary, survey_parquet};
use super::target::Target;
use super::{DType, Destination, LoadOptions, LoadStats, Tensor, binary, groups, listing, workers};

/// Each thread holds some tens of megabytes of pages.
const MOST_DEFAULT_THREADS: usize = 32;

/// A tensor whose files have been listed and measured, and whose data has not been read.
#[derive(Clone, Debug)]
pub struct TensorPlan {
    layout: Arc<Layout>,
    shape: Vec<usize>,
    full_shape: Vec<usize>,
    key_rows: Vec<Range<usize>>,
    warning: Option<String>,
    device: Option<usize>,
    threads: usize,
}

/// What the jobs of a load share. Footers are not kept, since there may be 100,000.
#[derive(Debug)]
pub(super) struct Layout {
    /// The files with chosen rows, each with its place among the rows of all files.
    pub files: Vec<(Arc<File>, Range<usize>)>,
    /// Binary files have none.
    pub columns: Vec<Column>,
    pub width: usize,
    pub dtype: DType,
    pub selection: Selection,
}

impl TensorPlan {
    /// Lists the files, reads their footers, and makes every check that needs no page.
    pub async fn new(
        paths: impl IntoIterator<Item = impl AsRef<str>>,
        options: &LoadOptions,
        runtime: &RuntimeEnv,
    ) -> Result<Self> {
        options.check()?;
        let paths: Vec<_> = paths
            .into_iter()
            .map(|path| path.as_ref().to_string())
            .collect();
        if paths.is_empty() {
            return plan_err!("the list of files is empty");
        }
        let mut files = match &options.keys {
            Some(keys) => listing::list_keys(&paths, keys, runtime).await?,
            None => listing::list(paths, runtime).await?,
        };
        let is_binary = keep_loadable(&mut files, options)?;
        let files: Vec<_> = files.into_iter().map(Arc::new).collect();
        let survey = match is_binary {
            true => survey_binary(&files, options)?,
            false => survey_parquet(files.clone(), options).await?,
        };
        Self::of(files, survey, options)
    }

    fn of(files: Vec<Arc<File>>, survey: Survey, options: &LoadOptions) -> Result<Self> {
        let Survey {
            rows,
            columns,
            width,
        } = survey;
        let fits = |total: &usize| {
            total
                .checked_mul(width)
                .and_then(|all| all.checked_mul(8))
                .is_some()
        };
        let total = rows
            .iter()
            .try_fold(0, |total: usize, rows| total.checked_add(*rows));
        let total = total.filter(fits).ok_or_else(|| {
            files[0].blame(exec_datafusion_err!(
                "the files claim more rows than can exist"
            ))
        })?;
        let full_shape =
            full_shape(total, width, &columns, options).map_err(|error| files[0].blame(error))?;
        let warning = conversion(&columns, options).map_err(|error| files[0].blame(error))?;
        let selection = options.share.of(total)?;

        let mut key_sizes = vec![0; options.keys.as_ref().map_or(0, Vec::len)];
        let (mut touched, mut end) = (Vec::new(), 0);
        for (file, rows) in files.into_iter().zip(rows) {
            let start = end;
            end += rows;
            let chosen = selection.before(end) - selection.before(start);
            if let Some(size) = key_sizes.get_mut(file.key) {
                *size += chosen;
            }
            if chosen > 0 {
                touched.push((file, start..end));
            }
        }
        let key_rows = key_sizes.into_iter().scan(0, |end, size| {
            *end += size;
            Some(*end - size..*end)
        });
        let cores = std::thread::available_parallelism().map_or(1, NonZero::get);
        Ok(Self {
            shape: [&[selection.len()], &full_shape[1..]].concat(),
            full_shape,
            key_rows: key_rows.collect(),
            warning,
            device: options.device,
            threads: options.threads.unwrap_or(cores.min(MOST_DEFAULT_THREADS)),
            layout: Arc::new(Layout {
                files: touched,
                columns,
                width,
                dtype: options.dtype,
                selection,
            }),
        })
    }

    /// The shape of this rank's tensor.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The shape of all ranks' rows together.
    pub fn full_shape(&self) -> &[usize] {
        &self.full_shape
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.layout.dtype
    }

    /// The size of this rank's tensor.
    pub fn byte_len(&self) -> usize {
        self.shape.iter().product::<usize>() * self.dtype().size()
    }

    /// For each of [`LoadOptions::keys`], its rows in this rank's tensor. The range is empty for
    /// a key that the dataset lacks, or that other ranks get.
    pub fn key_rows(&self) -> &[Range<usize>] {
        &self.key_rows
    }

    /// Says which columns are converted, if any are. It has been logged too.
    pub fn warning(&self) -> Option<&str> {
        self.warning.as_deref()
    }

    /// Allocates the tensor where [`LoadOptions::device`] says, and fills it.
    pub async fn load(self) -> Result<Tensor> {
        let device = self.device;
        Tensor::load(self, device).await
    }

    /// Fills a host buffer of exactly [`byte_len`](Self::byte_len) bytes, and hands it back.
    /// It is moved because a leaked future would end a borrow while threads still write.
    pub async fn fill_buffer<B: AsMut<[u8]> + 'static>(&self, mut buffer: B) -> Result<B> {
        let bytes = buffer.as_mut();
        // SAFETY: this future is pinned and owns the buffer, and drops it after the inner one.
        let destination = unsafe { Destination::host(bytes.as_mut_ptr(), bytes.len()) };
        self.fill(destination).await?;
        Ok(buffer)
    }

    /// Fills memory of exactly [`byte_len`](Self::byte_len) bytes. Nothing writes to it once the
    /// future has ended or been dropped. After an error it holds some of the rows.
    pub async fn fill(&self, destination: Destination) -> Result<LoadStats> {
        if destination.len() != self.byte_len() {
            return plan_err!(
                "the destination has {} bytes, but a {} tensor of shape {} has {}",
                destination.len(),
                self.dtype(),
                spell(self.shape.iter().copied().map(Some)),
                self.byte_len()
            );
        }
        let target = Arc::new(Target::new(destination, self.dtype())?);
        let jobs = match self.layout.columns.is_empty() {
            true => binary::jobs(&self.layout),
            false => groups::jobs(&self.layout),
        };
        workers::run_all(jobs, Arc::clone(&target), self.threads).await?;
        Ok(target.stats())
    }
}

fn full_shape(
    rows: usize,
    width: usize,
    columns: &[Column],
    options: &LoadOptions,
) -> Result<Vec<usize>> {
    let expected = options.expected_shape.as_deref();
    let is_vector = match columns {
        [Column { is_list: false, .. }] | [] if width == 1 => {
            expected.map_or(options.last_dim.is_none(), |sizes| sizes.len() == 1)
        }
        _ => false,
    };
    let shape = if is_vector {
        vec![rows]
    } else {
        vec![rows, width]
    };
    let agrees = |expected: &&[Option<usize>]| {
        expected.len() == shape.len()
            && expected
                .iter()
                .zip(&shape)
                .all(|(expected, size)| expected.is_none_or(|e| e == *size))
    };
    let by_last_dim = [None, options.last_dim];
    let wrong = expected.filter(|expected| !agrees(expected));
    match wrong.or(options
        .last_dim
        .is_some_and(|last| last != width)
        .then_some(&by_last_dim))
    {
        Some(expected) => plan_err!(
            "the shape of {} is {}, but {} is expected",
            columns.first().map_or("the files".into(), |column| format!(
                "column '{}' in all files",
                column.name
            )),
            spell(shape.into_iter().map(Some)),
            spell(expected.iter().copied())
        ),
        None => Ok(shape),
    }
}

fn spell(shape: impl Iterator<Item = Option<usize>>) -> String {
    let sizes: Vec<_> = shape
        .map(|size| size.map_or("any".into(), |size| size.to_string()))
        .collect();
    format!(
        "({}{})",
        sizes.join(", "),
        if sizes.len() == 1 { "," } else { "" }
    )
}

fn conversion(columns: &[Column], options: &LoadOptions) -> Result<Option<String>> {
    let dtype = options.dtype;
    let differing = columns.iter().filter(|column| column.dtype != dtype);
    let described = differing
        .map(Column::to_string)
        .collect::<Vec<_>>()
        .join(", ");
    if described.is_empty() {
        return Ok(None);
    } else if options.strict {
        return plan_err!("{described}, and strict mode does not convert to {dtype}");
    }
    let warning = format!("{described}; converting to {dtype}");
    log::warn!("{warning}");
    Ok(Some(warning))
}
