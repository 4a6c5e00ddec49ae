//! Frames that lie on the device give the files that the same rows give from the host.

use std::ptr::null_mut;
use std::sync::Arc;

use arrow::ffi::{FFI_ArrowArray, FFI_ArrowSchema};
use cudarc::driver::sys;
use datafusion::arrow::array::{Array, ArrayData, ArrayRef, RecordBatch, StructArray};
use datafusion::arrow::compute::SortOptions;
use datafusion::arrow::datatypes::{DataType, Field};
use datafusion_gpu_sink::{ArrowDeviceArray, DatasetOptions, DatasetWriter, Frame, dlpack};

use crate::generate::{Generator, seeds};
use crate::support::{ENGINES, Session, ids, is_own_process, keyed};

/// Another library's allocations on device 0, which it fills on a stream of its own.
struct Producer {
    allocations: Vec<u64>,
    stream: usize,
    event: Box<usize>,
}

impl Default for Producer {
    fn default() -> Self {
        let mut stream = null_mut();
        let non_blocking = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: the pointer is to a local.
        in_context(|| unsafe { sys::cuStreamCreate(&mut stream, non_blocking) });
        Self {
            allocations: Vec::new(),
            stream: stream as usize,
            event: Box::default(),
        }
    }
}

fn in_context(call: impl FnOnce() -> sys::CUresult) {
    let mut context = null_mut();
    // SAFETY: the pointer is to a local, and each push has its pop.
    unsafe {
        sys::cuInit(0).result().unwrap();
        sys::cuDevicePrimaryCtxRetain(&mut context, 0)
            .result()
            .unwrap();
        sys::cuCtxPushCurrent_v2(context).result().unwrap();
        call().result().unwrap();
        sys::cuCtxPopCurrent_v2(null_mut());
    }
}

impl Producer {
    fn upload(&mut self, bytes: &[u8]) -> u64 {
        let (mut address, size) = (0, bytes.len().max(1).next_multiple_of(16));
        // SAFETY: the allocation is large enough, and the driver has staged the bytes on return.
        in_context(|| unsafe {
            sys::cuMemAlloc_v2(&mut address, size);
            sys::cuMemcpyHtoDAsync_v2(
                address,
                bytes.as_ptr().cast(),
                bytes.len(),
                self.stream as _,
            )
        });
        self.allocations.push(address);
        address
    }

    /// Points an exported array at device copies of its buffers.
    fn move_buffers(&mut self, exported: &FFI_ArrowArray, data: &ArrayData) {
        let first_value = exported.num_buffers() - data.buffers().len();
        for index in (0..exported.num_buffers()).filter(|index| !exported.buffer(*index).is_null())
        {
            let size = match index.checked_sub(first_value) {
                Some(buffer) => data.buffers()[buffer].len(),
                None => (data.offset() + data.len()).div_ceil(8),
            };
            // SAFETY: that is the buffer's size, and the export owns its table of pointers.
            unsafe {
                let address = self.upload(std::slice::from_raw_parts(exported.buffer(index), size));
                *exported.buffers.add(index) = address as _;
            }
        }
        for (index, child) in data.child_data().iter().enumerate() {
            self.move_buffers(
                exported
                    .dictionary()
                    .unwrap_or_else(|| exported.child(index)),
                child,
            );
        }
    }

    /// The rows from `first` on, by the offset of the table's own array.
    fn frame(&mut self, batch: &RecordBatch, first: usize) -> datafusion::error::Result<Frame> {
        let data = StructArray::from(batch.clone()).into_data();
        let mut array = FFI_ArrowArray::new(&data);
        self.move_buffers(&array, &data);
        (array.offset, array.length) = (first as i64, (batch.num_rows() - first) as i64);
        let sync_event: *mut sys::CUevent = (&raw mut *self.event).cast();
        // SAFETY: the event's place is boxed, and the copies were queued on that stream.
        in_context(|| unsafe {
            sys::cuEventCreate(sync_event, 0);
            sys::cuEventRecord(*sync_event, self.stream as _)
        });
        let array = ArrowDeviceArray {
            array,
            device_id: 0,
            device_type: dlpack::CUDA,
            sync_event: sync_event.cast(),
            reserved: [0; 3],
        };
        let schema = FFI_ArrowSchema::try_from(data.data_type()).unwrap();
        // SAFETY: both were exported from `data`.
        unsafe { Frame::from_arrow_device(array, &schema) }
    }
}

/// On the emulator, a later read of this memory ends the process.
impl Drop for Producer {
    fn drop(&mut self) {
        for address in &self.allocations {
            // SAFETY: `upload` allocated it.
            in_context(|| unsafe { sys::cuMemFree_v2(*address) });
        }
        // SAFETY: `default` made it.
        in_context(|| unsafe { sys::cuStreamDestroy_v2(self.stream as _) });
    }
}

async fn writer(session: &Session, batch: &RecordBatch, order_by: &[&str]) -> DatasetWriter {
    let mut options = DatasetOptions::of_session(&session.ctx);
    options.partition_by = vec!["k".into()];
    options.order_by = order_by
        .iter()
        .map(|name| (name.to_string(), SortOptions::default().desc()))
        .collect();
    options.set("compression", "uncompressed").unwrap();
    DatasetWriter::create(
        &session.ctx,
        &session.expand("$DIR/out/"),
        batch.schema(),
        options,
    )
    .await
    .unwrap()
}

fn has_views(data_type: &DataType) -> bool {
    data_type.to_string().contains("View")
}

async fn check(engine: &'static str, batch: &RecordBatch, order_by: &[&str]) {
    let (host, device) = (Session::new("cpu"), Session::new(engine));
    let (mut expected, mut found) = (
        writer(&host, batch, order_by).await,
        writer(&device, batch, order_by).await,
    );
    for first in [0, 5] {
        expected
            .write(batch.slice(first, batch.num_rows() - first))
            .await
            .unwrap();
        let mut producer = Producer::default();
        found
            .write_frame(producer.frame(batch, first).unwrap())
            .await
            .unwrap();
    }
    expected.write(batch.clone()).await.unwrap();
    expected.finish().await.unwrap();
    let (mut producer, metrics) = (Producer::default(), found.metrics());
    found
        .finish_with(producer.frame(batch, 0).unwrap())
        .await
        .unwrap();
    device.assert_engine_ran(&metrics, 1);
    assert!(
        host.rows() == device.rows(),
        "{engine}: {:?}",
        batch.schema()
    );
}

fn batch_of(random: &mut Generator, fields: Vec<Field>, rows: usize) -> RecordBatch {
    let fields = fields
        .into_iter()
        .filter(|field| !has_views(field.data_type()));
    let columns: Vec<ArrayRef> = fields.map(|field| random.array(&field, rows)).collect();
    keyed(3, [ids(rows)].into_iter().chain(columns))
}

#[tokio::test]
async fn nested_columns_are_read_in_place_and_not_after_the_write_returns() {
    if !is_own_process(&[("GPU_SINK_EXACT_ALLOCATIONS", "1")]) {
        return;
    }
    for seed in seeds(0..12) {
        println!("seed {seed}");
        let mut random = Generator::new(seed);
        let fields = (0..3).map(|_| random.field("", 3)).collect();
        let (rows, order_by) = (
            random.pick(&[6, 129, 1000]),
            random.pick(&[&[][..], &[], &["c0"]]),
        );
        let batch = batch_of(&mut random, fields, rows);
        for engine in ENGINES {
            check(engine, &batch, order_by).await;
        }
    }
}

#[tokio::test]
async fn every_flat_type() {
    let fields = Generator::flat_types()
        .into_iter()
        .map(|data_type| Field::new("", data_type, true));
    let batch = batch_of(&mut Generator::new(1), fields.collect(), 500);
    for engine in ENGINES {
        check(engine, &batch, &[]).await;
    }
}

#[tokio::test]
async fn a_frame_of_several_slices_keeps_its_order() {
    let batch = keyed(2, [ids(150_000)]);
    let session = Session::new("auto");
    let mut writer = writer(&session, &batch, &[]).await;
    let metrics = writer.metrics();
    let mut producer = Producer::default();
    writer
        .write_frame(producer.frame(&batch, 0).unwrap())
        .await
        .unwrap();
    writer.finish().await.unwrap();
    assert!(crate::support::metric(&metrics, "gpu_pages") > 0);
    session.assert_holds(&[batch]);
}

#[tokio::test]
async fn what_cannot_be_read_is_refused() {
    let session = Session::new("gpu");
    let (plain, mut producer) = (keyed(1, [ids(3)]), Producer::default());
    let views = Generator::new(0).values(&DataType::Utf8View, 3);
    for (data, message) in [
        (views.to_data(), "Utf8View cannot be read from a GPU"),
        (ids(3).to_data(), "not an address on a GPU"),
    ] {
        let array = ArrowDeviceArray {
            array: FFI_ArrowArray::new(&data),
            device_id: 0,
            device_type: dlpack::CUDA,
            sync_event: null_mut(),
            reserved: [0; 3],
        };
        let schema = FFI_ArrowSchema::try_from(data.data_type()).unwrap();
        // SAFETY: the claim that host memory is on the device is checked before any read.
        let error = unsafe { Frame::new().push_arrow_device("c", array, &schema) }.unwrap_err();
        assert!(error.to_string().contains(message), "{error}");
    }

    let with_null = Arc::new(datafusion::arrow::array::Int64Array::from(vec![
        Some(1),
        None,
        Some(3),
    ]));
    let strict =
        RecordBatch::try_from_iter([("k", plain.column(0).clone()), ("c0", ids(3))]).unwrap();
    let frame = producer
        .frame(&keyed(1, [with_null as ArrayRef]), 0)
        .unwrap();
    let error = writer(&session, &strict, &[])
        .await
        .finish_with(frame)
        .await
        .unwrap_err();
    assert!(
        error.to_string().contains("'c0' is declared NOT NULL"),
        "{error}"
    );

    assert_eq!(session.entries(), [""; 0]);
}
