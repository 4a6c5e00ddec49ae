//! Brings another library's device memory and work to the host, for the little that must go there.

use cudarc::driver::sys;

use super::{Device, Fence, ForeignMemory, Result, Stream};

impl ForeignMemory {
    /// Copies all of it, and waits for that.
    pub fn read(&self, to: &mut [u8]) -> Result<()> {
        assert_eq!(to.len(), self.bytes.len());
        // SAFETY: `to` is as long as the copy, which is over when the call returns.
        Device::open(self.ordinal)?.call("cuMemcpyDtoH", || unsafe {
            sys::cuMemcpyDtoH_v2(to.as_mut_ptr().cast(), self.bytes.ptr(), to.len())
        })
    }
}

/// Blocks until the work before each fence is over.
pub fn wait_for_all(ordinal: usize, fences: &[Fence]) -> Result<()> {
    let mut stream = Stream::new(&Device::open(ordinal)?)?;
    fences.iter().try_for_each(|fence| stream.wait_for(fence))?;
    stream.wait().map(drop)
}
