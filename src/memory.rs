//! A write's host memory: what it charges to DataFusion's pool, and where it spills.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, LazyLock, OnceLock};

use bytes::Bytes;
use datafusion::common::{Result, resources_err};
use datafusion::execution::DiskManager;
use datafusion::execution::memory_pool::{MemoryConsumer, MemoryLimit, MemoryReservation};
use datafusion::execution::runtime_env::RuntimeEnv;
use datafusion::physical_plan::metrics::{Count, Gauge};
use rustix::fs::{FallocateFlags, fallocate};
use sysinfo::{Pid, Process, ProcessRefreshKind, ProcessesToUpdate, System};

use crate::store::{Held, Holder};

const SMALLEST_POOL: usize = 8 << 20;

static PROCESS_MEMORY: LazyLock<usize> = LazyLock::new(|| {
    let mut system = System::new().expect("Linux is supported");
    system.refresh_memory();
    let pid = Pid::from_u32(std::process::id());
    let nothing = ProcessRefreshKind::nothing().without_tasks();
    system.refresh_processes_specifics(ProcessesToUpdate::Some(&[pid]), false, nothing);
    // Slurm and systemd limit a job in a cgroup of its own, which the system's limits leave out.
    let limits = system.process(pid).and_then(Process::cgroup_limits);
    limits.map_or(system.total_memory(), |limits| limits.total_memory) as usize
});

/// One write's account with the memory pool.
pub struct HostMemory {
    reservation: MemoryReservation,
    budget: usize,
    peak: Gauge,
}

impl HostMemory {
    pub fn new(runtime: &RuntimeEnv, peak: Gauge) -> Result<Arc<Self>> {
        let budget = match runtime.memory_pool.memory_limit() {
            MemoryLimit::Finite(limit) if limit < SMALLEST_POOL => {
                return resources_err!(
                    "a Parquet write needs a memory limit of {} MiB or more, and it is {limit} bytes",
                    SMALLEST_POOL >> 20
                );
            }
            // The rest is for the query that feeds the write.
            MemoryLimit::Finite(limit) => limit / 4 * 3,
            _ => *PROCESS_MEMORY / 4,
        };
        let consumer = MemoryConsumer::new("PartitionedParquetSink").with_can_spill(true);
        Ok(Arc::new(Self {
            reservation: consumer.register(&runtime.memory_pool),
            budget,
            peak,
        }))
    }

    /// The share for rows that wait in windows.
    pub fn for_windows(&self) -> usize {
        self.budget / 2
    }

    /// The share for pages that wait for a row group or an upload.
    pub fn for_pending(&self) -> usize {
        self.budget / 4
    }

    /// The share for pages on their way from an engine to their files.
    pub fn for_output(&self) -> usize {
        self.budget / 8
    }

    /// The share for each of staging, uploads and row groups being put together.
    pub fn for_transfers(&self) -> usize {
        self.budget / 32
    }

    /// Charges memory that is bounded by its share, or that the write cannot go on without.
    pub fn charge(self: &Arc<Self>, bytes: usize) -> Charge {
        let mut charge = Charge {
            memory: Arc::clone(self),
            bytes: 0,
        };
        charge.grow(bytes);
        charge
    }

    /// Charges or refunds memory whose owner keeps its own count.
    pub fn resize(&self, change: isize) {
        match usize::try_from(change) {
            Ok(more) => self.reservation.grow(more),
            Err(_) => self.reservation.shrink(change.unsigned_abs()),
        }
        self.peak.set_max(self.reservation.size());
    }
}

/// Bytes charged until this is dropped.
pub struct Charge {
    memory: Arc<HostMemory>,
    bytes: usize,
}

impl Charge {
    pub fn grow(&mut self, bytes: usize) {
        self.memory.resize(bytes as isize);
        self.bytes += bytes;
    }

    pub fn absorb(&mut self, mut other: Self) {
        self.bytes += std::mem::take(&mut other.bytes);
    }

    pub fn try_grow(&mut self, bytes: usize) -> bool {
        let granted = self.memory.reservation.try_grow(bytes).is_ok();
        if granted {
            self.memory.resize(0);
            self.bytes += bytes;
        }
        granted
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.memory.resize(-(self.bytes as isize));
    }
}

/// Keeps bytes in memory while their share lasts, and in one unnamed file after that.
pub struct Pending {
    memory: Arc<HostMemory>,
    in_memory: Arc<AtomicUsize>,
    directory: Option<PathBuf>,
    disks: Arc<DiskManager>,
    file: OnceLock<Result<Arc<File>, String>>,
    file_size: AtomicU64,
    spilled: Count,
}

impl Pending {
    const DISK_BLOCK: u64 = 4096;

    pub fn new(
        memory: &Arc<HostMemory>,
        runtime: &RuntimeEnv,
        directory: Option<PathBuf>,
        spilled: Count,
    ) -> Self {
        Self {
            memory: Arc::clone(memory),
            in_memory: Arc::default(),
            directory,
            disks: Arc::clone(&runtime.disk_manager),
            file: OnceLock::new(),
            file_size: AtomicU64::new(0),
            spilled,
        }
    }

    /// Whether bytes that need not wait may, without pushing those that must to disk.
    pub fn has_spare_room(&self, bytes: usize) -> bool {
        self.in_memory.load(Relaxed) + bytes <= self.memory.for_pending() / 2
    }

    /// The file has no name, so a killed process leaves nothing, and DataFusion's cap on spill
    /// does not count it.
    fn create_file(&self) -> Result<File> {
        if let Some(directory) = &self.directory {
            return Ok(tempfile::tempfile_in(directory)?);
        }
        let neighbour = self.disks.create_tmp_file("pages of a Parquet write")?;
        Ok(neighbour
            .path()
            .and_then(Path::parent)
            .map_or_else(tempfile::tempfile, tempfile::tempfile_in)?)
    }

    fn spill(&self, parts: &[Bytes], size: u64) -> io::Result<OnDisk> {
        let file = self.file.get_or_init(|| {
            self.create_file()
                .map(Arc::new)
                .map_err(|e| e.strip_backtrace())
        });
        let file = file.clone().map_err(io::Error::other)?;
        // Whole blocks can be given back to the file system, and are worth it for large entries.
        let alignment = if size < 4 * Self::DISK_BLOCK {
            1
        } else {
            Self::DISK_BLOCK
        };
        let room = size.next_multiple_of(alignment);
        let start = self
            .file_size
            .fetch_add(room + alignment - 1, Relaxed)
            .next_multiple_of(alignment);
        file.write_all_at(&parts.concat(), start)?;
        self.spilled.add(size as usize);
        Ok(OnDisk {
            file,
            start,
            size,
            room,
        })
    }
}

impl Holder for Pending {
    fn hold(&self, parts: &[Bytes]) -> io::Result<Box<dyn Held>> {
        let size: usize = parts.iter().map(Bytes::len).sum();
        let mut charge = self.memory.charge(0);
        if self.in_memory.fetch_add(size, Relaxed) + size <= self.memory.for_pending()
            && charge.try_grow(size)
        {
            let total = Arc::clone(&self.in_memory);
            return Ok(Box::new(InMemory {
                bytes: parts.concat().into(),
                total,
                _charge: charge,
            }));
        }
        self.in_memory.fetch_sub(size, Relaxed);
        let spilled = self.spill(parts, size as u64).map_err(|error| {
            io::Error::new(
                error.kind(),
                format!("cannot spill to disk (gpu.spill_dir sets the place): {error}"),
            )
        })?;
        Ok(Box::new(spilled))
    }

    fn transfer_budget(&self) -> usize {
        self.memory.for_transfers()
    }
}

struct InMemory {
    bytes: Bytes,
    total: Arc<AtomicUsize>,
    _charge: Charge,
}

impl Held for InMemory {
    fn load(&self) -> io::Result<Bytes> {
        Ok(self.bytes.clone())
    }
}

impl Drop for InMemory {
    fn drop(&mut self) {
        self.total.fetch_sub(self.bytes.len(), Relaxed);
    }
}

struct OnDisk {
    file: Arc<File>,
    start: u64,
    size: u64,
    room: u64,
}

impl Held for OnDisk {
    fn load(&self) -> io::Result<Bytes> {
        let mut bytes = vec![0; self.size as usize];
        self.file.read_exact_at(&mut bytes, self.start)?;
        Ok(bytes.into())
    }
}

impl Drop for OnDisk {
    fn drop(&mut self) {
        if self.room.is_multiple_of(Pending::DISK_BLOCK) {
            // Where holes cannot be punched, the space returns when the write ends.
            let hole = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            let _ = fallocate(&self.file, hole, self.start, self.room);
        }
    }
}
