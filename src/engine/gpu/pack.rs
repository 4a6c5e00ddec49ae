//! Collects scattered device bytes into one pinned buffer, with one launch and one copy.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;

use crate::cuda::abi::{CopyJob, CopySpansArgs, Span};
use crate::cuda::{Lane, PinnedPool, Result};

/// A block copies this much, so that large spans are spread over the device.
const JOB_SIZE: u64 = 32 << 10;

/// Where something will be in the packed bytes.
pub type Place = Range<usize>;

#[derive(Default)]
pub struct Packer {
    /// `to` counts from the start of the packed bytes.
    jobs: Vec<CopyJob>,
    size: usize,
}

impl Packer {
    /// The spans must stay as they are until `download`.
    pub fn add(&mut self, spans: &[Span]) -> Place {
        let start = self.size;
        for span in spans {
            let job = |done| CopyJob {
                from: span.data + done,
                to: self.size as u64 + done,
                size: JOB_SIZE.min(span.size - done),
            };
            self.jobs
                .extend((0..span.size).step_by(JOB_SIZE as usize).map(job));
            self.size += span.size as usize;
        }
        start..self.size
    }

    pub fn download(mut self, lane: &mut Lane, pinned: &Arc<PinnedPool>) -> Result<Bytes> {
        if self.size == 0 {
            return Ok(Bytes::new());
        }
        let packed = lane.alloc::<u8>(self.size)?;
        self.jobs.iter_mut().for_each(|job| job.to += packed.ptr());
        let jobs = lane.upload(&self.jobs)?.ptr();
        lane.launch(self.jobs.len(), CopySpansArgs { jobs })?;
        let mut host = pinned.take(self.size)?;
        lane.download_into(packed, &mut host)?;
        Ok(Bytes::from_owner(host))
    }
}
