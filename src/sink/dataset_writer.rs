//! The sink without a query: batches in, one commit at the end.

use std::fmt;
use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;

use datafusion::arrow::compute::SortOptions;
use datafusion::arrow::datatypes::{DataType, Schema, SchemaRef};

use datafusion::common::{DFSchema, Result, exec_err};
use datafusion::datasource::listing::ListingTableUrl;
use datafusion::datasource::physical_plan::FileOutputMode;
use datafusion::physical_expr::PhysicalSortExpr;
use datafusion::physical_expr::expressions::col;
use datafusion::physical_plan::metrics::{ExecutionPlanMetricsSet, MetricsSet};
use datafusion::prelude::SessionContext;
use futures::{Stream, StreamExt, TryStreamExt, stream};

use super::{DatasetOptions, Destination, Input, Rebatcher, Write, WriteSpec, WrittenFile};
use crate::engine::CORES;
use crate::frame::Frame;

/// Appends to a partitioned dataset any number of times, and publishes all of it at once.
///
/// Many small appends give the same files as one large one. Nothing is visible before
/// [`finish`](Self::finish), and dropping the writer removes all that it wrote. After a call that
/// failed or was cancelled, the writer can only be aborted.
///
/// ```
/// # #[tokio::main] async fn main() -> datafusion::error::Result<()> {
/// use std::sync::Arc;
/// use datafusion::arrow::array::{ArrayRef, Float32Array, Int32Array, RecordBatch};
/// use datafusion::prelude::SessionContext;
/// use datafusion_gpu_sink::{DatasetOptions, DatasetWriter};
///
/// # let directory = tempfile::tempdir()?;
/// # let path = &format!("{}/out/", directory.path().display());
/// let batch = RecordBatch::try_from_iter([
///     ("centroid", Arc::new(Int32Array::from(vec![1, 2, 1])) as ArrayRef),
///     ("score", Arc::new(Float32Array::from(vec![0.5, 0.7, 0.9]))),
/// ])?;
/// let ctx = SessionContext::new();
/// let mut options = DatasetOptions::of_session(&ctx);
/// options.partition_by = vec!["centroid".into()];
///
/// let mut writer = DatasetWriter::create(&ctx, path, batch.schema(), options).await?;
/// writer.write(batch.clone()).await?;
/// writer.write(batch).await?;
/// let files = writer.finish().await?;
/// assert_eq!(files.iter().map(|file| file.rows).collect::<Vec<_>>(), [4, 2]);
/// # Ok(()) }
/// ```
pub struct DatasetWriter {
    write: Write,
    schema: SchemaRef,
    rebatcher: Rebatcher,
    metrics: ExecutionPlanMetricsSet,
    batches_are_reused: bool,
    /// Set during a call, and left set by one that may have taken only some of its rows.
    is_broken: bool,
}

impl DatasetWriter {
    /// Begins a write to `location`, a path or URL as in COPY, with the session's object stores
    /// and memory pool.
    pub async fn create(
        ctx: &SessionContext,
        location: &str,
        schema: SchemaRef,
        options: DatasetOptions,
    ) -> Result<Self> {
        let url = ListingTableUrl::parse(location)?;
        let destination = Destination {
            single_file: options.partition_by.is_empty()
                && FileOutputMode::Automatic.single_file_output(&url),
            url,
            key_names: options.partition_by,
            keep_keys: options.keep_partition_by_columns,
        };
        let sort_key = |(name, options): &(String, SortOptions)| {
            Ok(PhysicalSortExpr::new(col(name, &schema)?, *options))
        };
        let order = options
            .order_by
            .iter()
            .map(sort_key)
            .collect::<Result<Vec<_>>>()?;
        let spec = WriteSpec::new(
            destination,
            Arc::clone(&schema),
            &options.parquet,
            options.gpu,
            (order.clone(), &schema),
            &order,
        )?
        .for_this_machine()?;
        let metrics = ExecutionPlanMetricsSet::new();
        let write = Write::begin(Arc::new(spec), None, &ctx.task_ctx(), &metrics).await?;
        Ok(Self {
            write,
            schema,
            rebatcher: Rebatcher::default(),
            metrics,
            batches_are_reused: options.batches_are_reused,
            is_broken: false,
        })
    }

    /// Appends a batch. This waits while the write's memory is spent.
    pub async fn write(&mut self, batch: RecordBatch) -> Result<()> {
        let at_once = if batch.num_rows() > Rebatcher::MOST_ROWS {
            CORES.current_num_threads()
        } else {
            1
        };
        self.feed(stream::iter([Ok(batch)]), at_once).await
    }

    /// Appends every batch of a stream, in order.
    pub async fn write_stream(
        &mut self,
        batches: impl Stream<Item = Result<RecordBatch>> + Send,
    ) -> Result<()> {
        self.feed(batches, CORES.current_num_threads()).await
    }

    async fn feed(
        &mut self,
        batches: impl Stream<Item = Result<RecordBatch>> + Send,
        at_once: usize,
    ) -> Result<()> {
        self.check_not_broken()?;
        self.is_broken = true;
        let is_lent = self.batches_are_reused;
        let Self {
            write,
            schema,
            rebatcher,
            ..
        } = self;
        let batches = batches.map(|batch| {
            let batch = batch?;
            check_columns(schema, batch.schema_ref())?;
            rebatcher
                .push(Input {
                    is_lent,
                    ..batch.into()
                })
                .map(|ready| stream::iter(ready).map(Ok))
        });
        write.feeder().feed(batches.try_flatten(), at_once).await?;
        if is_lent {
            write.feeder().finish_staging().await?;
        }
        self.is_broken = false;
        Ok(())
    }

    /// Appends a frame, and returns when its memory may be freed or changed.
    ///
    /// Columns on a GPU are encoded before that, so large frames are the fastest. Under `order_by`,
    /// each such frame is one of the 400 runs that a sort can merge.
    pub async fn write_frame(&mut self, frame: Frame) -> Result<()> {
        self.feed_frame(frame, false).await
    }

    /// Appends a last frame and finishes, which saves waiting for that frame on its own.
    pub async fn finish_with(mut self, frame: Frame) -> Result<Vec<WrittenFile>> {
        match self.feed_frame(frame, true).await {
            Ok(()) => self.finish().await,
            Err(error) => self.abort().await.and(Err(error)),
        }
    }

    async fn feed_frame(&mut self, frame: Frame, is_last: bool) -> Result<()> {
        self.check_not_broken()?;
        self.is_broken = true;
        check_columns(&self.schema, &frame.schema())?;
        self.write
            .feeder()
            .feed_frame(frame, &mut self.rebatcher, is_last)
            .await?;
        self.is_broken = false;
        Ok(())
    }

    fn check_not_broken(&self) -> Result<()> {
        if self.is_broken {
            return exec_err!(
                "an earlier call to this writer failed or was cancelled, so it publishes nothing"
            );
        }
        Ok(())
    }

    /// The figures that EXPLAIN ANALYZE shows for a write. They keep counting through `finish`.
    pub fn metrics(&self) -> MetricsSet {
        self.metrics.clone_inner()
    }

    /// Publishes the files and returns them, sorted by path.
    pub async fn finish(mut self) -> Result<Vec<WrittenFile>> {
        let rest = async {
            self.check_not_broken()?;
            self.write
                .feeder()
                .feed(stream::iter(self.rebatcher.flush()).map(Ok), 1)
                .await
        };
        match rest.await {
            Ok(()) => self.write.commit().await,
            Err(error) => self.write.abort().await.and(Err(error)),
        }
    }

    /// Removes all that was written, and returns when it is gone.
    pub async fn abort(self) -> Result<()> {
        self.write.abort().await
    }
}

impl fmt::Debug for DatasetWriter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DatasetWriter")
            .field("schema", &self.schema)
            .finish_non_exhaustive()
    }
}

/// Libraries differ in how they lay out the same strings and lists.
fn holds_the_same(expected: &DataType, found: &DataType) -> bool {
    use DataType::*;
    match (expected, found) {
        (FixedSizeList(_, one), FixedSizeList(_, other)) if one != other => false,
        (
            List(one) | LargeList(one) | FixedSizeList(one, _),
            List(other) | LargeList(other) | FixedSizeList(other, _),
        ) => holds_the_same(one.data_type(), other.data_type()),
        _ => DFSchema::datatype_is_logically_equal(expected, found),
    }
}

fn check_columns(schema: &Schema, batch: &Schema) -> Result<()> {
    let (expected, found) = (schema.fields(), batch.fields());
    if expected.len() != found.len() {
        return exec_err!(
            "the writer has {} columns, and this batch {}",
            expected.len(),
            found.len()
        );
    }
    match expected
        .iter()
        .zip(found)
        .find(|(a, b)| a.name() != b.name() || !holds_the_same(a.data_type(), b.data_type()))
    {
        Some((a, b)) => exec_err!(
            "the writer has the column '{}' {}, where this batch has '{}' {}",
            a.name(),
            a.data_type(),
            b.name(),
            b.data_type()
        ),
        None => Ok(()),
    }
}
