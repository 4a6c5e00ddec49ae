//! Installs the sink on a session, writes embeddings by centroid, and reads them back.
//!
//!     cargo run --release --example embedded

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, Int32Array, ListArray, RecordBatch};
use datafusion::arrow::datatypes::{DataType, Float32Type};
use datafusion::dataframe::DataFrameWriteOptions;
use datafusion::error::Result;
use datafusion::execution::SessionStateBuilder;
use datafusion::functions_aggregate::count::count_all;
use datafusion::prelude::{ParquetReadOptions, SessionConfig, SessionContext, col};
use datafusion_gpu_sink::{GpuSinkExt, Progress, ProgressListener};

const ROWS: i32 = 10_000;
const WIDTH: i32 = 64;
const CENTROIDS: i32 = 4;

#[tokio::main]
async fn main() -> Result<()> {
    let listener = ProgressListener::new(|progress: &Progress| {
        if progress.done {
            println!(
                "{} rows, {} files, {} bytes",
                progress.rows, progress.files, progress.bytes
            );
        }
    });
    let state = SessionStateBuilder::new()
        .with_config(SessionConfig::new().with_extension(Arc::new(listener)))
        .with_default_features()
        .with_gpu_sink()
        .build();
    let ctx = SessionContext::from(state);

    let scratch = tempfile::tempdir()?;
    let target = format!("{}/vectors/", scratch.path().display());

    // COPY and INSERT INTO go through the sink just as this does.
    let by_centroid = DataFrameWriteOptions::new().with_partition_by(vec!["centroid".to_owned()]);
    ctx.read_batch(vectors()?)?
        .write_parquet(&target, by_centroid, None)
        .await?;

    let key = ("centroid".to_owned(), DataType::Int32);
    ctx.read_parquet(
        &target,
        ParquetReadOptions::new().table_partition_cols(vec![key]),
    )
    .await?
    .aggregate(vec![col("centroid")], vec![count_all()])?
    .sort_by(vec![col("centroid")])?
    .show()
    .await
}

fn vectors() -> Result<RecordBatch> {
    let centroid = Int32Array::from_iter_values((0..ROWS).map(|row| row % CENTROIDS));
    let embedding = ListArray::from_iter_primitive::<Float32Type, _, _>(
        (0..ROWS).map(|row| Some((0..WIDTH).map(move |i| Some(((row * WIDTH + i) as f32).sin())))),
    );
    Ok(RecordBatch::try_from_iter([
        ("centroid", Arc::new(centroid) as ArrayRef),
        ("embedding", Arc::new(embedding) as ArrayRef),
    ])?)
}
