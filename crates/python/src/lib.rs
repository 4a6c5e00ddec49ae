//! The native half of the Python package. The Python half finds the protocol that an object speaks,
//! and hands its capsules over; everything else is the library's.

mod errors;
mod lent;
mod load;
mod running;
mod session;
mod source;
mod tensor;
mod writer;

// glibc's hands each page's buffer back to the system, and faults it in again for the next.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

#[pyo3::pymodule]
mod _native {
    use pyo3::prelude::*;

    #[pymodule_export]
    use super::{
        lent::Lent, load::load_tensor, session::Session, session::Table, source::Source,
        tensor::Tensor, writer::Writer,
    };

    #[pymodule_init]
    fn init(module: &Bound<'_, PyModule>) -> PyResult<()> {
        // A record takes the GIL, which the chatter of dependencies is not worth.
        let logger = pyo3_log::Logger::new(module.py(), pyo3_log::Caching::Loggers)?;
        // A load's one warning is raised as Python's.
        let logger =
            logger.filter_target("datafusion_gpu_sink::load".into(), log::LevelFilter::Off);
        let _ = logger.filter(log::LevelFilter::Warn).install();
        module.add("__version__", env!("CARGO_PKG_VERSION"))
    }
}
