//! Raw files, a stretch at a time.

use std::ops::Range;
use std::sync::Arc;

use datafusion::common::Result;
use futures::StreamExt;
use futures::stream::{self, BoxStream};

use super::file::File;
use super::plan::Layout;
use super::target::{Elements, Target};
use super::workers::{Context, Job};

const STRETCH_SIZE: usize = 4 << 20;

pub fn jobs(layout: &Arc<Layout>) -> BoxStream<'_, Result<Job>> {
    let step = (STRETCH_SIZE / (layout.width * layout.dtype.size())).max(1);
    let jobs = layout.files.iter().flat_map(move |(file, all)| {
        let span = layout.selection.span(all.clone()).unwrap_or_default();
        span.clone().step_by(step).filter_map(move |start| {
            let rows = layout.selection.span(start..span.end.min(start + step))?;
            let (layout, file, first_row) = (Arc::clone(layout), Arc::clone(file), all.start);
            let job: Job = Box::new(move |target, context| {
                copy(&layout, (&file, first_row), rows, target, context)
                    .map_err(|error| file.blame(error))
            });
            Some(Ok(job))
        })
    });
    stream::iter(jobs).boxed()
}

/// Reads `rows` whole: a request for each small block would cost more than the rows between.
fn copy(
    layout: &Layout,
    (file, first_row): (&File, usize),
    rows: Range<usize>,
    target: &Target,
    context: &Context,
) -> Result<()> {
    let row_size = layout.width * layout.dtype.size();
    let bytes_from = |first: usize, rows: &Range<usize>| {
        (rows.start - first) * row_size..(rows.end - first) * row_size
    };
    let Range { start, end } = bytes_from(first_row, &rows);
    let range = start as u64..end as u64;
    let read = context.unless_stopped(file.read(std::slice::from_ref(&range)));
    let mut bytes = context.runtime.block_on(read)?.remove(0);
    let place = layout.selection.before(rows.start)..layout.selection.before(rows.end);
    if place.len() < rows.len() {
        let mut chosen = Vec::with_capacity(place.len() * row_size);
        for block in layout.selection.within(rows.clone()) {
            chosen.extend_from_slice(&bytes[bytes_from(rows.start, &block)]);
        }
        bytes = chosen.into();
    }
    let elements = Elements {
        first: place.start * layout.width,
        stride: 1,
    };
    let mut writer = target.writer()?;
    writer.put(layout.dtype, &bytes, elements)?;
    writer.count_host_rows(place.len());
    writer.finish()
}
