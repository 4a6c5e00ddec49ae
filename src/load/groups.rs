//! Parquet files, a part of a row group at a time.

use std::ops::Range;
use std::sync::Arc;

use datafusion::common::{DataFusionError, Result, exec_datafusion_err, exec_err};
use futures::stream::{self, BoxStream};
use futures::{FutureExt, StreamExt, TryStreamExt};
use parquet::file::metadata::{ParquetMetaData, RowGroupMetaData};

use super::columns::{Column, Contents};
use super::file::{File, PageSource};
use super::plan::Layout;
use super::rows;
use super::survey::spawned;
use super::target::{Elements, Target, Writer};
use super::workers::{Context, Job};
use crate::pages::{FileBytes, GroupReader, Unit, without_panic};

/// About the memory in which a thread reads and decodes, unless one page is larger.
const UNIT_COST: usize = 8 << 20;
/// A larger row group is shared among threads, where the offset index says where pages start.
const JOB_SIZE: usize = 32 << 20;
const FOOTERS_AHEAD: usize = 16;

struct OpenFile {
    layout: Arc<Layout>,
    file: Arc<File>,
    footer: ParquetMetaData,
    contents: Contents,
    /// Among the rows of all files.
    first_row: usize,
}

/// Some rows of a row group.
struct Part {
    open: Arc<OpenFile>,
    group: usize,
    /// The row of the file at which the group starts.
    group_start: usize,
    rows: Range<u64>,
}

pub fn jobs(layout: &Arc<Layout>) -> BoxStream<'_, Result<Job>> {
    let opened = stream::iter(0..layout.files.len()).map(move |index| {
        let (layout, (file, rows)) = (Arc::clone(layout), layout.files[index].clone());
        spawned(async move {
            let open = OpenFile::new(layout, Arc::clone(&file), rows).await;
            Ok(Arc::new(open.map_err(|error| file.blame(error))?).parts())
        })
    });
    let jobs = opened
        .buffered(FOOTERS_AHEAD)
        .map_ok(|parts| stream::iter(parts).map(Part::into_job));
    jobs.try_flatten().boxed()
}

impl OpenFile {
    async fn new(layout: Arc<Layout>, file: Arc<File>, rows: Range<usize>) -> Result<Self> {
        const CHANGED: &str = "the file has changed since the load was planned";
        let mut footer = file.footer().await.map_err(|error| match error {
            // Its footer was sound then.
            DataFusionError::ParquetError(_) => error.context(CHANGED),
            other => other,
        })?;
        let names: Vec<_> = layout
            .columns
            .iter()
            .map(|column| column.name.clone())
            .collect();
        let contents = Contents::of(&footer, &names)?;
        if (contents.rows, contents.width, &contents.columns)
            != (rows.len(), Some(layout.width), &layout.columns)
        {
            return exec_err!("{CHANGED}");
        }
        let is_whole = layout.selection.span(rows.clone()) == Some(rows.clone());
        if !is_whole
            || footer
                .row_groups()
                .iter()
                .any(|group| jobs_in(group, &layout) > 1)
        {
            footer = file.with_offset_index(footer).await?;
        }
        Ok(Self {
            layout,
            file,
            footer,
            contents,
            first_row: rows.start,
        })
    }

    fn parts(self: Arc<Self>) -> Vec<Part> {
        let (mut parts, mut end) = (Vec::new(), 0);
        for (group, metadata) in self.footer.row_groups().iter().enumerate() {
            let group_start = end;
            end += metadata.num_rows() as usize;
            let first = self.first_row + group_start;
            let Some(chosen) = self.layout.selection.span(first..self.first_row + end) else {
                continue;
            };
            let (mut start, stop) = ((chosen.start - first) as u64, (chosen.end - first) as u64);
            let least =
                (metadata.num_rows() as u64).div_ceil(jobs_in(metadata, &self.layout) as u64);
            for cut in self
                .page_starts(group)
                .filter(|cut| *cut < stop)
                .chain([stop])
            {
                if cut == stop || cut >= start + least {
                    parts.push(Part {
                        open: Arc::clone(&self),
                        group,
                        group_start,
                        rows: start..cut,
                    });
                    start = cut;
                }
            }
        }
        parts
    }

    fn page_starts(&self, group: usize) -> impl Iterator<Item = u64> {
        let index = self.footer.offset_index();
        let index = index.and_then(|index| index.get(group)?.get(self.contents.leaves[0].0));
        let pages = index.into_iter().flat_map(|index| index.page_locations());
        pages.map(|page| page.first_row_index as u64)
    }
}

fn jobs_in(group: &RowGroupMetaData, layout: &Layout) -> usize {
    let size = group.num_rows() as usize * layout.width * layout.columns[0].stored().size();
    size.div_ceil(JOB_SIZE).max(1)
}

impl Part {
    fn into_job(self) -> Result<Job> {
        Ok(Box::new(move |target, context| {
            self.load(target, context)
                .map_err(|error| self.open.file.blame(error))
        }))
    }

    fn load(&self, target: &Target, context: &Context) -> Result<()> {
        let OpenFile {
            file,
            footer,
            contents,
            ..
        } = &*self.open;
        let local = context.unless_stopped(file.open_if_local().map(Ok));
        let local = context.runtime.block_on(local)?;
        let source = PageSource(Arc::clone(file), context.clone());
        let bytes = FileBytes::new(Box::new(source), local, context.runtime.clone());
        let mut reader = GroupReader::open(
            &bytes,
            (footer, self.group),
            &contents.leaves,
            self.rows.clone(),
            UNIT_COST,
        )?;
        reader.shelf = target.shelf();
        let (mut writer, mut row) = (target.writer()?, self.rows.start);
        while row < self.rows.end {
            context.check()?;
            let unit = reader.unit_at(row, 0)?;
            self.place(&unit, &mut writer)?;
            row = unit.rows.end;
        }
        writer.finish()
    }

    fn place(&self, unit: &Unit, writer: &mut Writer) -> Result<()> {
        let OpenFile {
            layout,
            footer,
            contents,
            first_row,
            ..
        } = &*self.open;
        let row_in_file = self.group_start + unit.rows.start as usize;
        let first = layout.selection.before(first_row + row_in_file) * layout.width;
        let (stride, per_row) = (layout.columns.len(), layout.width / layout.columns.len());
        let locate = |(pages, column): (_, &Column)| {
            rows::locate(pages, &unit.rows, per_row).map_err(|(row, flaw)| {
                let row = self.group_start as u64 + row;
                exec_datafusion_err!("column '{}' {flaw} in row {row}", column.name)
            })
        };
        let located: Vec<_> = unit
            .columns
            .iter()
            .zip(&layout.columns)
            .map(locate)
            .collect::<Result<_>>()?;

        if !writer.decode_on_device(unit, layout, first)? {
            for (index, (column, pieces)) in layout.columns.iter().zip(located).enumerate() {
                let leaf = footer
                    .file_metadata()
                    .schema_descr()
                    .column(contents.leaves[index].0);
                let (stored, dictionary) =
                    (column.stored(), unit.columns[index].dictionary.as_deref());
                let (mut elements, mut failure) = (
                    Elements {
                        first: first + index,
                        stride,
                    },
                    Ok(()),
                );
                let mut put = |bytes: &[u8]| {
                    if failure.is_ok() {
                        failure = writer.put(stored, bytes, elements);
                    }
                    elements.first += bytes.len() / stored.size() * stride;
                };
                for piece in pieces {
                    without_panic(|| piece.decode(dictionary, (&leaf, stored.size()), &mut put))?;
                }
                failure?;
            }
            writer.count_host_rows((unit.rows.end - unit.rows.start) as usize);
        }
        match writer.misfit() {
            Some(element) => exec_err!(
                "column '{}' has a value that does not fit {} in row {}",
                layout.columns[element % stride].name,
                layout.dtype,
                row_in_file + (element - first) / layout.width
            ),
            None => Ok(()),
        }
    }
}
