//! Gives the test process a GPU: the real one if there is one, and else the emulator.

use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;

use libloading::Library;

/// Set it to fail, instead of emulating, where there is no card.
pub const REQUIRE_CARD: &str = "GPU_SINK_REQUIRE_CARD";
/// Set it to emulate even where there is a card.
pub const EMULATE: &str = "GPU_SINK_EMULATE";

/// The emulator, unless the tests run on a card. Call this before anything looks for a driver.
pub fn emulator() -> Option<&'static Library> {
    static EMULATOR: LazyLock<Option<Library>> = LazyLock::new(|| {
        let has_card = std::path::Path::new("/dev/nvidiactl").exists();
        if std::env::var_os(EMULATE).is_none()
            && (has_card || std::env::var_os(REQUIRE_CARD).is_some())
        {
            assert!(
                has_card,
                "{REQUIRE_CARD} is set, and there is no NVIDIA card"
            );
            return None;
        }
        // SAFETY: the library only registers its kernels as it loads. Its soname makes it the
        // one that a later search for libcuda finds.
        Some(unsafe { Library::new(build()) }.unwrap())
    });
    EMULATOR.as_ref()
}

fn build() -> PathBuf {
    // The Python tests look there too, so it is compiled once.
    let target = std::env::var_os("CARGO_TARGET_DIR").unwrap_or("target".into());
    let directory = PathBuf::from(target).join("emulator");
    let status = Command::new("tests/emulator/build.sh")
        .arg(&directory)
        .status()
        .unwrap();
    assert!(status.success(), "the emulator needs a C++ compiler");
    directory.join("libcuda.so")
}
