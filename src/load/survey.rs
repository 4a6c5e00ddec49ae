//! Decides the format of the listed files, and counts their rows.

use std::sync::Arc;

use datafusion::common::runtime::SpawnedTask;
use datafusion::common::{Result, internal_datafusion_err, plan_datafusion_err, plan_err};
use futures::{StreamExt, TryStreamExt, stream};

use super::columns::{Column, Contents};
use super::file::File;
use super::{CONCURRENT_REQUESTS, FileFormat, LoadOptions, Share};

const PARQUET: &[&str] = &["parquet", "parq", "pq"];
/// Read as raw bytes, their headers would become rows.
const REFUSED: &[&str] = &["pt", "pth", "npy"];

/// What the files hold.
pub struct Survey {
    /// Of each file.
    pub rows: Vec<usize>,
    pub columns: Vec<Column>,
    pub width: usize,
}

/// Drops what merely lies beside Parquet files, and says whether the files are binary.
pub fn keep_loadable(files: &mut Vec<File>, options: &LoadOptions) -> Result<bool> {
    let has_parquet = files.iter().any(|file| file.has_extension(PARQUET));
    let is_binary = match options.format {
        FileFormat::Auto => {
            options.last_dim.is_some() && options.columns.is_empty() && !has_parquet
        }
        format => format == FileFormat::Binary,
    };
    if !is_binary && has_parquet {
        files.retain(|file| !file.is_incidental || file.has_extension(PARQUET));
    }
    if let Some(file) = files.iter().find(|file| file.has_extension(REFUSED)) {
        return plan_err!(
            "{}: .pt, .pth and .npy files are not raw rows; read it with torch.load or numpy.load, or save it with tofile",
            file.name()
        );
    }
    match (is_binary, &options.share) {
        (true, _) if !options.columns.is_empty() => {
            plan_err!("binary files have no columns to choose")
        }
        (false, Share::RoundRobin { .. }) => {
            plan_err!("round robin is for binary files; Parquet is shared out by interval")
        }
        _ => Ok(is_binary),
    }
}

pub fn survey_binary(files: &[Arc<File>], options: &LoadOptions) -> Result<Survey> {
    let is_vector = matches!(options.expected_shape.as_deref(), Some([_]));
    let width = options.stated_width().or(is_vector.then_some(1));
    let width = width
        .ok_or_else(|| plan_datafusion_err!("binary files need last_dim, the elements in a row"))?;
    let (dtype, row_size) = (
        options.dtype,
        width.saturating_mul(options.dtype.size()) as u64,
    );
    let rows = files.iter().map(|file| match file.size % row_size {
        0 => Ok((file.size / row_size) as usize),
        _ => plan_err!(
            "{}: its {} bytes are not whole rows of {width} {dtype}",
            file.name(),
            file.size
        ),
    });
    Ok(Survey {
        rows: rows.collect::<Result<_>>()?,
        columns: Vec::new(),
        width,
    })
}

pub async fn survey_parquet(files: Vec<Arc<File>>, options: &LoadOptions) -> Result<Survey> {
    let names: Arc<[String]> = options.columns.as_slice().into();
    let read = move |file: Arc<File>| {
        let names = Arc::clone(&names);
        spawned(async move {
            let contents = file
                .footer()
                .await
                .and_then(|footer| Contents::of(&footer, &names));
            Ok((contents.map_err(|error| file.blame(error))?, file))
        })
    };
    let mut footers = stream::iter(files)
        .map(read)
        .buffered(CONCURRENT_REQUESTS)
        .boxed();
    let (mut rows, mut model) = (Vec::new(), None::<(Contents, Arc<File>)>);
    while let Some((contents, file)) = footers.try_next().await? {
        rows.push(contents.rows);
        if let Some((other, other_file)) = &model {
            contents
                .check_agrees(other, || other_file.name())
                .map_err(|error| file.blame(error))?;
        }
        if model
            .as_ref()
            .is_none_or(|(other, _)| other.width.is_none())
        {
            model = Some((contents, file));
        }
    }
    let (Contents { columns, width, .. }, _) = model.expect("a listing has files");
    Ok(Survey {
        rows,
        columns,
        width: width.or(options.stated_width()).unwrap_or(0),
    })
}

/// Runs `work` on any of the runtime's threads, for as long as the result is awaited.
pub async fn spawned<T: Send + 'static>(
    work: impl Future<Output = Result<T>> + Send + 'static,
) -> Result<T> {
    SpawnedTask::spawn(work)
        .await
        .map_err(|error| internal_datafusion_err!("{error}"))?
}
