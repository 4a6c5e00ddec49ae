//! SQL from files and pipes.

use std::fs;

use crate::sandbox::Sandbox;

const SQL_DIRECTORY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../sql");

#[test]
fn every_script_in_sql_runs_twice_with_one_result() {
    let scripts: Vec<_> = fs::read_dir(SQL_DIRECTORY)
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .collect();
    assert!(!scripts.is_empty());
    for script in scripts {
        let sandbox = Sandbox::new();
        let run = || sandbox.csv(&["-f", script.to_str().unwrap()]).success();
        assert_eq!(run(), run(), "{script:?}");
    }
}

#[test]
fn the_quick_start_reads_back_what_it_wrote() {
    let sandbox = Sandbox::new();
    let printed = sandbox
        .csv(&["-f", &format!("{SQL_DIRECTORY}/quickstart.sql")])
        .success();
    assert_eq!(printed.matches(",12500,true\n").count(), 8, "{printed}");
    assert_eq!(sandbox.list("out/vectors").len(), 8);
}

#[test]
fn files_run_however_they_were_saved() {
    let plain = "SELECT 'é;' AS a;\nSELECT\n2 AS b;\n";
    let utf16 = format!("\u{feff}{plain}")
        .encode_utf16()
        .flat_map(u16::to_le_bytes)
        .collect();
    let saved: [Vec<u8>; 9] = [
        plain.into(),
        format!("\u{feff}{plain}").into(),
        utf16,
        plain.replace('\n', "\r\n").into(),
        format!("-- old\n{plain}").replace('\n', "\r").into(),
        format!("#!/usr/bin/env -S datafusion-gpu-cli -f\n{plain}").into(),
        "SELECT 'é;' AS a;; SELECT 2 AS b".into(),
        "-- it's;\nSELECT 'é;' AS a; -- one\n/* two;\n*/ SELECT -- ;\n2 AS b;\n  -- end".into(),
        "SELECT 'é;' AS a; -- one\n\\pset format csv\nSELECT 2 AS b;\n\\q\nSELECT 3;".into(),
    ];
    for bytes in saved {
        let sandbox = Sandbox::new();
        sandbox.write("a.sql", &bytes);
        let printed = sandbox
            .csv(&["-f", "a.sql"])
            .success()
            .replace("Output format is Csv.\n", "");
        assert_eq!(
            printed,
            "a\né;\nb\n2\n",
            "{}",
            String::from_utf8_lossy(&bytes)
        );
    }
}

#[test]
fn a_string_may_span_lines_that_look_like_anything() {
    let printed = Sandbox::new()
        .pipe(&[], "SELECT length('a;\n-- b\n\\q\n') AS n;")
        .success();
    assert_eq!(printed, "n\n11\n");
}

#[test]
fn a_failed_write_ends_the_script_and_names_its_line() {
    let sql = "SELECT 1 AS a;\n\n-- fails\nCOPY (SELECT value AS k, 1 / value AS v FROM range(3))\n\
               TO 'out/' STORED AS PARQUET PARTITIONED BY (k);\nSELECT 2 AS b;\n";
    let sandbox = Sandbox::new();
    sandbox.write("a.sql", sql);
    for (outcome, place) in [
        (sandbox.csv(&["-f", "a.sql"]), "a.sql:4: "),
        (sandbox.pipe(&[], sql), "<stdin>:4: "),
    ] {
        outcome.assert_failure(1, place);
        outcome.assert_failure(1, "Divide by zero");
        assert_eq!(outcome.stdout, "a\n1\n");
    }
    assert_eq!(sandbox.list(""), ["a.sql"]);
}

#[test]
fn a_broken_file_is_an_error() {
    for (bytes, message) in [
        (
            &b"SELECT 1;\nSELECT '\xe9';"[..],
            "a.sql:2: stream did not contain valid UTF-8",
        ),
        (b"SELECT 'open;\n", "Unterminated string"),
        (b"\\nonsense", "\\nonsense is not a command"),
        (b"\\i a.sql", "nested more than"),
    ] {
        let sandbox = Sandbox::new();
        sandbox.write("a.sql", bytes);
        sandbox.csv(&["-f", "a.sql"]).assert_failure(1, message);
    }
}

#[test]
fn a_missing_file_stops_the_run_before_it_starts() {
    let sandbox = Sandbox::new();
    sandbox.write("a.sql", "SELECT 1;");
    let outcome = sandbox.csv(&["-f", "a.sql", "b.sql"]);
    outcome.assert_failure(1, "b.sql: No such file");
    assert_eq!(outcome.stdout, "");
}
