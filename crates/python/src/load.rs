//! `load_tensor`, into new memory or a tensor that Python lends.

use std::sync::Arc;

use datafusion::common::{Result, ScalarValue, plan_datafusion_err, plan_err};
use datafusion::prelude::SessionConfig;
use datafusion_gpu_sink::{DType, Destination, LoadOptions, Place, Share, TensorPlan};
use pyo3::prelude::*;

use crate::errors::to_python;
use crate::lent::Lent;
use crate::running::{Host, Surroundings};
use crate::tensor::Tensor;

#[derive(FromPyObject)]
pub struct Request {
    paths: Vec<String>,
    columns: Vec<String>,
    dtype: Option<String>,
    rank: usize,
    world_size: usize,
    rows_per_rank: Option<Vec<usize>>,
    block_rows: Option<usize>,
    keys: Option<Vec<Key>>,
    device: Option<usize>,
    shape: Option<Vec<Option<usize>>>,
    last_dim: Option<usize>,
    strict: bool,
    format: String,
    threads: Option<usize>,
}

type Key = Vec<(String, Option<KeyValue>)>;

/// Only floats are spelled otherwise in a directory's name than in Python.
#[derive(FromPyObject)]
enum KeyValue {
    Text(String),
    Float(f64),
}

impl Request {
    fn into_options(self, out: Option<&Lent>) -> Result<(Vec<String>, LoadOptions)> {
        let of_out = |out: &Lent| {
            let found = DType::ALL
                .iter()
                .find(|dtype| out.tensor.dtype == (**dtype).into());
            found
                .copied()
                .ok_or_else(|| plan_datafusion_err!("out is not of integers or floats"))
        };
        let dtype = match (
            self.dtype.map(|name| name.parse()).transpose()?,
            out.map(of_out).transpose()?,
        ) {
            (Some(asked), Some(of_out)) if asked != of_out => {
                return plan_err!("out is {of_out}, and dtype is {asked}");
            }
            (asked, of_out) => asked
                .or(of_out)
                .ok_or_else(|| plan_datafusion_err!("give dtype, or out"))?,
        };
        let (rank, world_size) = (self.rank, self.world_size);
        let share = match (self.rows_per_rank, self.block_rows) {
            (None, None) => Share::Even { rank, world_size },
            (None, Some(block_rows)) => Share::RoundRobin {
                rank,
                world_size,
                block_rows,
            },
            (Some(rows_per_rank), None) if [1, rows_per_rank.len()].contains(&world_size) => {
                Share::Rows {
                    rank,
                    rows_per_rank,
                }
            }
            _ => {
                return plan_err!(
                    "rows_per_rank must have a size for each rank, and no block_rows beside it"
                );
            }
        };
        let part = |(name, value)| match value {
            Some(KeyValue::Text(text)) => (name, ScalarValue::from(text)),
            Some(KeyValue::Float(number)) => (name, number.into()),
            None => (name, ScalarValue::Null),
        };
        let key = |key: Vec<_>| key.into_iter().map(part).collect();
        let options = LoadOptions {
            dtype,
            columns: self.columns,
            strict: self.strict,
            expected_shape: self.shape,
            last_dim: self.last_dim,
            share,
            keys: self.keys.map(|keys| keys.into_iter().map(key).collect()),
            format: self.format.parse()?,
            device: self.device,
            threads: self.threads,
        };
        Ok((self.paths, options))
    }
}

/// Also returns the warning about a conversion.
#[pyfunction]
pub fn load_tensor(
    py: Python<'_>,
    request: Request,
    out: Option<&Lent>,
    surroundings: Surroundings,
) -> PyResult<(Tensor, Option<String>)> {
    let host = Host::new(surroundings, SessionConfig::new())?;
    let (paths, options) = request.into_options(out).map_err(to_python)?;
    host.run(py, async {
        let plan = TensorPlan::new(paths, &options, &host.ctx.runtime_env()).await?;
        let tensor = match out {
            Some(out) => fill(&plan, out, options.device).await?,
            None => {
                let loaded = plan.clone().load().await?;
                Tensor::new(
                    &plan,
                    loaded.data_ptr() as u64,
                    loaded.device(),
                    Arc::new(loaded),
                )
            }
        };
        Ok((tensor, plan.warning().map(str::to_owned)))
    })
}

async fn fill(plan: &TensorPlan, out: &Lent, device: Option<usize>) -> Result<Tensor> {
    let Lent {
        tensor,
        owner,
        is_read_only,
    } = out;
    let size = tensor
        .contiguous_size()
        .map_err(|error| error.context("out"))?;
    let ordinal = tensor.ordinal()?;
    if *is_read_only {
        return plan_err!("out is read-only");
    } else if tensor.shape != plan.shape() {
        return plan_err!(
            "out has the shape {:?}, and this rank's rows {:?}",
            tensor.shape,
            plan.shape()
        );
    } else if size > 0 && device.is_some_and(|asked| ordinal != Some(asked)) {
        return plan_err!("out is not on the device that is asked for");
    }
    // SAFETY: `out` keeps its memory and stream, and Python waits for this call.
    let destination = unsafe {
        match (tensor.place, ordinal) {
            (Place::Device { stream }, Some(ordinal)) => {
                Destination::device(tensor.address, size, ordinal, stream)?
            }
            _ => Destination::host(tensor.address as *mut u8, size),
        }
    };
    plan.fill(destination).await?;
    Ok(Tensor::new(
        plan,
        tensor.address,
        ordinal,
        Arc::clone(owner),
    ))
}
