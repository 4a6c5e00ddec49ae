//! The default budget in a job that a scheduler such as Slurm or systemd limits.

use std::fs;
use std::path::Path;
use std::process::Command;

use crate::generate::Generator;
use crate::support::*;

const JOB_LIMIT: usize = 96 << 20;

/// The process is in `job/step`, and only `job` has a limit.
fn describe_job(proc: &Path) {
    let mount = proc.join("fs");
    let limit = JOB_LIMIT.to_string();
    for (group, max) in [("", "max"), ("job", &limit), ("job/step", "max")] {
        let group = mount.join(group);
        fs::create_dir(&group).unwrap();
        for (name, text) in [("max", max), ("current", "0"), ("stat", "anon 0")] {
            fs::write(group.join(format!("memory.{name}")), format!("{text}\n")).unwrap();
        }
    }
    fs::write(proc.join("cgroup"), "0::/job/step\n").unwrap();
    let mounts = format!("1 0 0:1 / {} rw - cgroup2 cgroup2 rw\n", mount.display());
    fs::write(proc.join("mountinfo"), mounts).unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_write_takes_a_quarter_of_its_jobs_limit() {
    let proc = tempfile::tempdir().unwrap();
    describe_job(proc.path());
    let library = proc.path().join("cgroup.so");
    let compiled = Command::new(std::env::var("CXX").unwrap_or("c++".into()))
        .args(["-shared", "-fPIC", "tests/integration/cgroup.cpp", "-o"])
        .arg(&library)
        .status();
    assert!(compiled.unwrap().success());
    if !is_own_process(&[
        ("LD_PRELOAD", library.to_str().unwrap()),
        ("FAKE_PROC", proc.path().to_str().unwrap()),
    ]) {
        return;
    }

    let batch = keyed(8, [Generator::new(1).embeddings(256, 1024)]);
    let batches = vec![batch; 64];
    let session = Session::new("cpu");
    let written = session
        .stream_of(&batches)
        .copy("'format.compression' 'uncompressed'")
        .await;
    assert!(
        written.metric("peak_host_memory") <= JOB_LIMIT / 4,
        "{}",
        written.metrics
    );
    session.assert_holds(&batches);
}
