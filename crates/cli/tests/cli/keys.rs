//! Names in `PARTITIONED BY` resolve as any SQL identifier.

use crate::sandbox::Sandbox;

fn copy(columns: &str, keys: &str) -> String {
    format!("COPY (SELECT 0 AS v, {columns}) TO 'out/' STORED AS PARQUET PARTITIONED BY ({keys});")
}

#[test]
fn each_spelling_finds_its_column() {
    for (columns, key, directory) in [
        (r#"1 AS "K""#, r#""K""#, "K=1"),
        (r#"1 AS "K""#, "`K`", "K=1"),
        ("1 AS k", "K", "k=1"),
        ("1 AS k", r#""k""#, "k=1"),
        (
            r#"1 AS "ship (é; day)""#,
            r#""ship (é; day)""#,
            "ship (%C3%A9; day)=1",
        ),
        (r#"1 AS "a""b""#, r#""a""b""#, "a%22b=1"),
        (r#"1 AS k, 2 AS "K""#, r#""K""#, "K=2"),
        // Stock DataFusion accepts these, by the name as typed.
        (r#"1 AS "K""#, "K", "K=1"),
        (r#"1 AS k, 2 AS "K""#, "K", "K=2"),
    ] {
        let sandbox = Sandbox::new();
        sandbox.csv(&["-c", &copy(columns, key)]).success();
        assert_eq!(sandbox.list("out"), [directory], "{key}");
    }
}

#[test]
fn a_quoted_name_keeps_its_case() {
    Sandbox::new()
        .csv(&["-c", &copy("1 AS k", r#""K""#)])
        .assert_failure(1, r#"No field named "K""#);
}

#[test]
fn files_pipes_and_includes_resolve_keys() {
    let sql = r#"COPY (SELECT 'ü PARTITIONED BY (v)' AS v, 1 AS "a b", 2 AS c)
        partitioned /* ) */ by (C, "a b") TO 'out/' STORED AS PARQUET"#;
    for (arguments, input) in [
        (&["-f", "copy.sql"][..], ""),
        (&[], sql),
        (&[], "\\i copy.sql"),
    ] {
        let sandbox = Sandbox::new();
        sandbox.write("copy.sql", sql);
        sandbox.pipe(arguments, input).success();
        assert_eq!(sandbox.list("out/c=2"), ["a b=1"]);
    }
}

#[test]
fn explain_resolves_keys() {
    let sandbox = Sandbox::new();
    let copy = copy(r#"1 AS "a b""#, r#""a b""#);
    let plan = sandbox
        .csv(&["-c", &format!("EXPLAIN FORMAT indent {copy}")])
        .success();
    let write = plan
        .lines()
        .find(|line| line.contains("GpuWriteExec"))
        .unwrap();
    assert!(write.contains("a b"), "{plan}");
    assert!(sandbox.list("").is_empty());
    sandbox
        .csv(&["-c", &format!("EXPLAIN ANALYZE {copy}")])
        .success();
    assert_eq!(sandbox.list("out"), ["a b=1"]);
}

#[test]
fn an_external_table_takes_quoted_keys() {
    for (columns, keys) in [
        (r#"(v BIGINT, "K" INT)"#, r#""K""#),
        ("(v BIGINT)", r#""K" INT"#),
        ("", r#""K""#),
    ] {
        let sandbox = Sandbox::new();
        let create = format!(
            "CREATE EXTERNAL TABLE t {columns} STORED AS PARQUET PARTITIONED BY ({keys}) LOCATION 'out/'"
        );
        let printed = sandbox
            .csv(&[
                "-c",
                &copy(r#"1 AS "K""#, r#""K""#),
                &create,
                r#"SELECT "K" FROM t"#,
            ])
            .success();
        assert!(printed.ends_with("K\n1\n"), "{create}: {printed}");
    }
}
