//! Feeds a frame that another library lends: its device columns stay where they are.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, NullArray};
use datafusion::common::{Result, exec_err};
use futures::{StreamExt, TryStreamExt, stream};
use tokio::sync::mpsc;

use super::{Feeder, Input, Profile, Rebatcher, WriteSpec};
use crate::engine::CORES;
use crate::engine::gpu::GpuEngine;
use crate::frame::{Column, DeviceArray, Frame, Owner};
use crate::options::Engine;

/// Kernels number the items of a batch in 32 bits, and a slice that goes to the host is charged late.
const SLICE_SIZE: usize = 256 << 20;

impl Feeder {
    /// Unless it is the last input, nothing refers to the frame's memory once this returns.
    pub(super) async fn feed_frame(
        &self,
        frame: Frame,
        rebatcher: &mut Rebatcher,
        is_last: bool,
    ) -> Result<()> {
        let (frame, spec) = (Arc::new(frame), &self.shared.spec);
        let sizes: Vec<_> = frame
            .columns
            .iter()
            .map(|column| column.size() as f64)
            .collect();
        let size = sizes.iter().sum::<f64>();
        let mut engine = None;
        if let Some(ordinal) = frame.device() {
            let ours = spec.devices();
            if ours != [ordinal] && spec.options.engine != Engine::Cpu {
                return exec_err!(
                    "the frame is on GPU {ordinal}, and this write uses {ours:?}; set gpu.devices to {ordinal}"
                );
            }
            let waiting = Arc::clone(&frame);
            self.blocking(move || waiting.wait_for_producers()).await?;
            // Its context exists, so the GPU is worth it at any size.
            engine = self
                .device_for(u64::MAX, Profile::of_sizes(&sizes, size))
                .await?;
        }

        let (in_use, mut released) = mpsc::channel::<()>(1);
        let owner: Owner = Arc::new((Arc::clone(&frame), in_use));
        let most_bytes = if engine.is_some() {
            SLICE_SIZE
        } else {
            SLICE_SIZE.min(self.page_budget() / 4)
        };
        let step = ((most_bytes as f64 / size * frame.num_rows() as f64) as usize)
            .clamp(1, Rebatcher::MOST_ROWS);
        let rows = frame.num_rows();
        let slice_at = move |start: usize| {
            let (frame, spec, owner) = (Arc::clone(&frame), Arc::clone(spec), Arc::clone(&owner));
            let engine = engine.clone();
            self.blocking(move || {
                let input = slice(
                    &frame,
                    &spec,
                    (start, step.min(rows - start)),
                    engine.as_deref(),
                    owner,
                )?;
                Ok(Input {
                    is_lent: !is_last,
                    ..input
                })
            })
        };
        let slices = stream::iter((0..rows).step_by(step))
            .map(slice_at)
            .buffered(2);
        let ready =
            slices.map(|input| Ok(stream::iter(rebatcher.push(input?)?).map(Ok)) as Result<_>);
        let at_once = if rows > step {
            CORES.current_num_threads().min(4)
        } else {
            1
        };
        self.feed(ready.try_flatten(), at_once).await?;

        if !is_last {
            self.finish_staging().await?;
            if !released.is_closed() {
                self.close_window();
                let waiting = async { Ok(released.recv().await) };
                self.shared.tasks.unless_failed(waiting).await?;
            }
        }
        Ok(())
    }
}

fn slice(
    frame: &Frame,
    spec: &WriteSpec,
    (start, count): (usize, usize),
    engine: Option<&GpuEngine>,
    owner: Owner,
) -> Result<Input> {
    let mut resident = vec![None; spec.held.fields().len()];
    let mut columns = Vec::new();
    let needed_on_host = spec.looked_at();
    for (index, column) in frame.columns.iter().enumerate() {
        let held = spec
            .file_columns
            .binary_search(&index)
            .ok()
            .filter(|_| !needed_on_host.contains(&index));
        columns.push(match (column, held.zip(engine)) {
            (Column::Device(array), Some((held, engine)))
                if engine.encodes(held) && fits(array, spec, held) =>
            {
                array.push_nodes(start, resident[held].insert(Vec::new()));
                Arc::new(NullArray::new(count)) as ArrayRef
            }
            _ => column.on_host(start, count)?,
        });
    }
    let engine = engine.filter(|_| resident.iter().any(Option::is_some));
    let resident = engine.map(|engine| engine.borrow(resident.into(), count, owner));
    Input::of_columns(columns, resident.transpose()?)
}

/// Whether kernels can read the array as the column that windows hold, with nothing to check.
fn fits(array: &DeviceArray, spec: &WriteSpec, held: usize) -> bool {
    let field = spec.held.field(held);
    array.data_type.equals_datatype(field.data_type())
        && (field.is_nullable() || array.validity.is_none())
}
