//! The CUDA driver behind safe types: devices, memory within a budget, and streams of launches.
//!
//! Host memory safety is settled here. Kernels get raw device addresses, whose misuse ends in a
//! driver error; the emulator and compute-sanitizer check those.

mod device;
mod error;
mod fetch;
mod foreign;
mod lane;
mod memory;
mod pinned;
mod shelf;
mod stream;

pub use device::{Device, DeviceInfo, find_devices};
pub use error::{CudaError, Result};
pub use fetch::wait_for_all;
pub use foreign::{Allocation, Fence, ForeignMemory};
pub use lane::Lane;
pub use memory::{Arena, Buffer, DevicePool};
pub use pinned::{Pinned, PinnedPool};
pub use shelf::Shelf;
pub use stream::Stream;

/// The arguments of a kernel, which also name it.
pub trait Kernel: bytemuck::Pod {
    const NAME: &str;
    const THREADS: u32;
}

/// Constants and structs shared with the kernels, generated from `kernels/abi`.
#[allow(dead_code, reason = "some are used by the kernels alone")]
pub mod abi {
    use super::Kernel;
    use bytemuck::{Pod, Zeroable};

    include!(concat!(env!("OUT_DIR"), "/abi.rs"));
}
