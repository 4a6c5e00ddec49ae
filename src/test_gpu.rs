//! The device that unit tests run kernels on.

use std::sync::Arc;

use crate::cuda::Device;

#[path = "../tests/emulator/load.rs"]
mod load;

pub fn open() -> Arc<Device> {
    load::emulator();
    Device::open(0).unwrap()
}
