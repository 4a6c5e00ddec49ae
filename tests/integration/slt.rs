//! Runs the sqllogictest files in `tests/slt` with each engine.

use async_trait::async_trait;
use datafusion::arrow::util::display::{ArrayFormatter, FormatOptions};
use datafusion::common::DataFusionError;
use sqllogictest::{AsyncDB, DBOutput, DefaultColumnType, Runner};

use crate::support::{ENGINES, Session, walk};

#[async_trait]
impl AsyncDB for Session {
    type Error = DataFusionError;
    type ColumnType = DefaultColumnType;

    async fn run(&mut self, sql: &str) -> Result<DBOutput<DefaultColumnType>, DataFusionError> {
        if sql == "LIST DIRECTORIES" {
            let directories = self
                .entries()
                .into_iter()
                .filter(|entry| self.path(entry).is_dir());
            return Ok(DBOutput::Rows {
                types: Vec::new(),
                rows: directories.map(|entry| vec![entry]).collect(),
            });
        }
        let mut rows = Vec::new();
        let format = FormatOptions::new().with_null("NULL");
        for batch in self.try_query(sql).await? {
            let columns = batch
                .columns()
                .iter()
                .map(|column| ArrayFormatter::try_new(column, &format))
                .collect::<Result<Vec<_>, _>>()?;
            rows.extend((0..batch.num_rows()).map(|row| {
                columns
                    .iter()
                    .map(|column| column.value(row).to_string())
                    .collect()
            }));
        }
        Ok(DBOutput::Rows {
            types: Vec::new(),
            rows,
        })
    }

    async fn shutdown(&mut self) {}
}

#[tokio::test]
async fn scripts() {
    let scripts = walk("tests/slt".as_ref());
    assert!(!scripts.is_empty());
    for script in scripts {
        for engine in ENGINES {
            let mut runner = Runner::new(|| async { Ok(Session::new(engine)) });
            runner
                .run_file_async(&script)
                .await
                .unwrap_or_else(|error| panic!("{engine}: {}", error.display(false)));
        }
    }
}
