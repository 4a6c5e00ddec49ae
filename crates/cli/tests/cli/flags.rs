//! Flags, exit codes, and what the shell adds to a session.

use std::fs;

use crate::sandbox::{PROGRAM, Sandbox, finish};

const COPY: &str = "COPY (SELECT 1 AS k, 2 AS v) TO 'out/' STORED AS PARQUET PARTITIONED BY (k)";

#[test]
fn files_run_before_commands() {
    let sandbox = Sandbox::new();
    sandbox.write("a.sql", "SELECT 1 AS a;");
    let printed = sandbox
        .csv(&["-c", "SELECT 2 AS b; SELECT 3 AS c", "-f", "a.sql"])
        .success();
    assert_eq!(printed, "a\n1\nb\n2\nc\n3\n");
}

#[test]
fn null_is_spelled_out_unless_the_environment_says_otherwise() {
    let sandbox = Sandbox::new();
    let arguments = ["-c", "SELECT NULL::int AS nothing"];
    assert!(sandbox.run(&arguments).success().contains("| NULL "));
    let outcome = finish(
        sandbox
            .command(PROGRAM)
            .env("DATAFUSION_FORMAT_NULL", "none")
            .args(arguments),
        "",
    );
    assert!(outcome.success().contains("| none "));
}

#[test]
fn the_plugin_plans_writes() {
    let plan = Sandbox::new()
        .run(&["-c", &format!("EXPLAIN {COPY}")])
        .success();
    assert!(plan.contains("GpuWriteExec"), "{plan}");
}

#[test]
fn an_error_stops_the_run_and_goes_to_stderr() {
    let sandbox = Sandbox::new();
    let outcome = sandbox.csv(&["-c", "SELECT * FROM missing", COPY]);
    outcome.assert_failure(1, "missing");
    assert_eq!(outcome.stdout, "");
    assert!(sandbox.list("").is_empty());
}

#[test]
fn bad_values_are_usage_errors() {
    for (flag, message) in [
        ("--memory-limit=lots", "a size looks like"),
        ("--disk-limit=-1g", "a size looks like"),
        ("--batch-size=0", "--batch-size"),
        ("--mem-pool-type=best", "--mem-pool-type"),
        ("--maxrows=some", "--maxrows"),
        ("--command=", "--command"),
    ] {
        Sandbox::new().run(&[flag]).assert_failure(2, message);
    }
}

#[test]
fn sizes_are_binary_however_they_are_typed() {
    for size in ["2g", "2GB", "2 GiB", "2048m", "2147483648"] {
        let show = [
            "SHOW datafusion.runtime.memory_limit",
            "SHOW datafusion.runtime.max_temp_directory_size",
        ];
        let printed = Sandbox::new()
            .csv(&["-m", size, "-d", size, "-c", show[0], show[1]])
            .success();
        assert_eq!(printed.matches(",2G\n").count(), 2, "{size}: {printed}");
    }
}

#[test]
fn the_memory_limit_holds_with_either_pool() {
    for pool in ["greedy", "fair"] {
        let query = "SELECT array_length(array_agg(value)) FROM range(1000000)";
        let outcome = Sandbox::new().csv(&["-m", "100k", "--mem-pool-type", pool, "-c", query]);
        outcome.assert_failure(1, "Resources exhausted");
        outcome.assert_failure(1, pool);
    }
}

#[test]
fn batch_size_and_maxrows_apply() {
    let sandbox = Sandbox::new();
    let printed = sandbox
        .csv(&["-b", "7", "-c", "SHOW datafusion.execution.batch_size"])
        .success();
    assert!(printed.ends_with(",7\n"), "{printed}");
    let printed = sandbox
        .run(&["--maxrows", "2", "-c", "SELECT * FROM range(9)"])
        .success();
    assert!(printed.contains("First 2 displayed"), "{printed}");
}

#[test]
fn data_path_moves_the_data_and_not_the_scripts() {
    let sandbox = Sandbox::new();
    sandbox.write("copy.sql", COPY);
    sandbox
        .csv(&["-p", "data", "-f", "copy.sql"])
        .assert_failure(1, "data: No such file");
    fs::create_dir(sandbox.path("data")).unwrap();
    sandbox.csv(&["-p", "data", "-f", "copy.sql"]).success();
    assert_eq!(sandbox.list("data/out"), ["k=1"]);
}

#[test]
fn rc_files_run_before_standard_input() {
    let sandbox = Sandbox::new();
    sandbox.write(".datafusionrc", "CREATE VIEW t AS SELECT 'home' AS rc;");
    sandbox.write("other.sql", "CREATE VIEW t AS SELECT 'other' AS rc;");
    assert_eq!(
        sandbox.pipe(&[], "SELECT * FROM t;").success(),
        "rc\nhome\n"
    );
    assert_eq!(
        sandbox
            .pipe(&["--rc", "other.sql"], "SELECT * FROM t;")
            .success(),
        "rc\nother\n"
    );
}

#[test]
fn files_are_tables_and_have_metadata() {
    let printed = Sandbox::new()
        .csv(&[
            "-c",
            "COPY (SELECT 5 AS v) TO 'one.parquet'",
            "SELECT * FROM 'one.parquet'",
            "SELECT stats_max FROM parquet_metadata('one.parquet')",
            "SELECT count(*) AS cached FROM metadata_cache()",
        ])
        .success();
    assert_eq!(printed, "count\n1\nv\n5\nstats_max\n5\ncached\n1\n");
}

#[test]
fn standard_input_is_a_table_unless_it_carries_the_sql() {
    let create = "CREATE EXTERNAL TABLE t STORED AS CSV LOCATION '/dev/stdin';";
    let sandbox = Sandbox::new();
    assert_eq!(
        sandbox
            .pipe(&["-c", create, "SELECT sum(n) AS s FROM t"], "n\n1\n2\n")
            .success(),
        "s\n3\n"
    );
    sandbox.pipe(&[], create).assert_failure(1, "stdin");
}

#[test]
fn gpu_info_agrees_with_the_library() {
    let outcome = Sandbox::new().run(&["--gpu-info"]);
    match datafusion_gpu_sink::find_devices() {
        Ok(devices) => assert_eq!(outcome.success().lines().count(), devices.len()),
        Err(reason) => outcome.assert_failure(1, &reason.to_string()),
    }
}

#[test]
fn a_hidden_gpu_is_an_error_only_when_asked_for() {
    let sandbox = Sandbox::new();
    let run = |arguments: &[&str]| {
        finish(
            sandbox
                .command(PROGRAM)
                .env("CUDA_VISIBLE_DEVICES", "")
                .args(arguments),
            "",
        )
    };
    run(&["--gpu-info"]).assert_failure(1, "No usable GPU");
    run(&["-c", "SET gpu.engine = 'gpu'", COPY]).assert_failure(1, "gpu.engine is 'gpu', but");
    assert!(sandbox.list("").is_empty());
    run(&["-c", COPY]).success();
    assert_eq!(sandbox.list("out"), ["k=1"]);
}

#[test]
fn falling_back_to_the_cpu_is_said_once() {
    let sandbox = Sandbox::new();
    let arguments = ["-q", "-c", "SET gpu.min_input_size = 0", COPY, COPY];
    let mut command = sandbox.command(PROGRAM);
    let outcome = finish(command.env("CUDA_VISIBLE_DEVICES", "").args(arguments), "");
    assert_eq!(
        outcome
            .stderr
            .matches("writing with the CPU engine")
            .count(),
        1,
        "{outcome:?}"
    );
    outcome.success();
}
