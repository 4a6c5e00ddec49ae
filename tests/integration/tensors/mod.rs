//! `load_tensor`, into host memory and onto the device.

mod destinations;
mod dtypes;
mod files;
mod pages;
mod store;

use std::fmt::Debug;
use std::path::Path;
use std::sync::Arc;

use datafusion::arrow::array::*;
use datafusion::arrow::buffer::OffsetBuffer;
use datafusion::arrow::datatypes::Field;
use datafusion::common::Result;
use datafusion_gpu_sink::*;
use parquet::arrow::ArrowWriter;
use parquet::file::properties::{EnabledStatistics, WriterProperties, WriterPropertiesBuilder};

use crate::support::Session;

const PLACES: [Option<usize>; 2] = [None, Some(0)];

fn floats(range: std::ops::Range<usize>) -> Vec<f32> {
    range.map(|value| value as f32).collect()
}

fn lists(values: ArrayRef, width: usize) -> ArrayRef {
    let offsets = OffsetBuffer::from_repeated_length(width, values.len() / width);
    let item = Field::new_list_field(values.data_type().clone(), true);
    Arc::new(ListArray::new(item.into(), offsets, values, None))
}

/// Rows of `width` floats that count up from the first row's number times `width`.
fn vectors(rows: std::ops::Range<usize>, width: usize) -> ArrayRef {
    let values = Float32Array::from(floats(rows.start * width..rows.end * width));
    lists(Arc::new(values), width)
}

/// Many pages and row groups, and no statistics that tell of NULLs.
fn small_pages() -> WriterPropertiesBuilder {
    WriterProperties::builder()
        .set_max_row_group_row_count(Some(100))
        .set_data_page_row_count_limit(16)
        .set_write_batch_size(16)
        .set_statistics_enabled(EnabledStatistics::None)
}

fn encode(columns: &[(&str, ArrayRef)], properties: WriterPropertiesBuilder) -> Vec<u8> {
    let batch = RecordBatch::try_from_iter(columns.iter().cloned()).unwrap();
    let mut writer =
        ArrowWriter::try_new(Vec::new(), batch.schema(), Some(properties.build())).unwrap();
    writer.write(&batch).unwrap();
    writer.into_inner().unwrap()
}

fn of_columns(dtype: DType, names: &[&str]) -> LoadOptions {
    LoadOptions {
        columns: names.iter().map(|name| name.to_string()).collect(),
        ..LoadOptions::new(dtype)
    }
}

fn float32() -> LoadOptions {
    LoadOptions::new(DType::Float32)
}

/// The rows `start..end` of `total`.
fn interval(start: usize, end: usize, total: usize) -> Share {
    Share::Rows {
        rank: 1,
        rows_per_rank: vec![start, end - start, total - end],
    }
}

#[track_caller]
fn assert_mentions(message: &str, parts: &[&str]) {
    assert!(
        parts.iter().all(|part| message.contains(part)),
        "{message}\nlacks one of {parts:?}"
    );
}

struct Files(Session);

impl Files {
    fn new() -> Self {
        Self(Session::new("cpu"))
    }

    fn put(&self, name: &str, bytes: &[u8]) {
        let path = self.0.path(name);
        std::fs::create_dir_all(Path::parent(&path).unwrap()).unwrap();
        std::fs::write(path, bytes).unwrap();
    }

    fn put_column(&self, name: &str, column: ArrayRef) {
        self.put(name, &encode(&[("v", column)], small_pages()));
    }

    async fn plan(&self, names: &[&str], options: &LoadOptions) -> Result<TensorPlan> {
        let path = |name: &&str| match name.contains("://") {
            true => name.to_string(),
            false => self.0.path(name).display().to_string(),
        };
        TensorPlan::new(names.iter().map(path), options, &self.0.ctx.runtime_env()).await
    }

    /// The error of a load that must fail before it allocates.
    async fn refusal(&self, names: &[&str], options: &LoadOptions) -> String {
        self.plan(names, options).await.unwrap_err().to_string()
    }

    async fn load(
        &self,
        names: &[&str],
        options: &LoadOptions,
        device: Option<usize>,
    ) -> Result<Tensor> {
        self.plan(
            names,
            &LoadOptions {
                device,
                ..options.clone()
            },
        )
        .await?
        .load()
        .await
    }

    /// Checks the elements in both places, and that Parquet pages were decoded there.
    async fn expect<T: Element + PartialEq + Debug>(
        &self,
        names: &[&str],
        options: &LoadOptions,
        shape: &[usize],
        elements: &[T],
    ) {
        for device in PLACES {
            let tensor = self.load(names, options, device).await.unwrap();
            assert_eq!((tensor.shape(), tensor.device()), (shape, device));
            assert_eq!(
                tensor.to_vec::<T>().unwrap(),
                elements,
                "{names:?} on {device:?}"
            );
            let is_binary = names[0].contains("bin");
            let on_gpu = if device.is_some() && !is_binary {
                shape[0]
            } else {
                0
            };
            let stats = tensor.stats();
            assert_eq!(
                (stats.gpu_rows, stats.host_rows),
                (on_gpu, shape[0] - on_gpu)
            );
        }
    }

    /// Checks that a load gets past the footers, and then fails in both places.
    async fn expect_failure(&self, names: &[&str], options: &LoadOptions, parts: &[&str]) {
        self.plan(names, options).await.unwrap();
        for device in PLACES {
            let error = self.load(names, options, device).await.unwrap_err();
            assert_mentions(&error.to_string(), parts);
        }
    }
}
