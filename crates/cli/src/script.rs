//! SQL from a file or a pipe, run as it arrives and stopped by its first error.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::mem;
use std::path::Path;

use encoding_rs_io::DecodeReaderBytesBuilder;

use crate::failure::Failure;
use crate::shell::Shell;
use crate::statements;

pub struct Script {
    name: String,
    bytes: Box<dyn Read>,
}

impl Script {
    pub fn open(path: &Path) -> Result<Self, Failure> {
        let name = path.display().to_string();
        let file = File::open(path).map_err(|error| Failure::from(error).at(&name))?;
        Ok(Self {
            name,
            bytes: Box::new(file),
        })
    }

    pub fn stdin() -> Self {
        Self {
            name: "<stdin>".to_owned(),
            bytes: Box::new(io::stdin()),
        }
    }

    pub async fn run(self, shell: &mut Shell) -> Result<(), Failure> {
        let name = &self.name;
        let text = DecodeReaderBytesBuilder::new()
            .utf8_passthru(true)
            .strip_bom(true)
            .build(self.bytes);
        let mut pending = Pending::default();
        for (line, number) in lines(text).zip(1..) {
            let here = |failure: Failure| failure.at(format_args!("{name}:{number}"));
            let line = line.map_err(|error| here(error.into()))?;
            if number == 1 && line.starts_with("#!") {
                continue;
            }
            if let Some(command) = line.strip_prefix('\\')
                && statements::is_complete(&pending.sql, shell.dialect())
            {
                mem::take(&mut pending).run(name, shell).await?;
                shell.run_command(command).await.map_err(here)?;
                continue;
            }
            pending.push(&line, number);
            if line.trim_end().ends_with(';')
                && statements::is_complete(&pending.sql, shell.dialect())
            {
                mem::take(&mut pending).run(name, shell).await?;
            }
        }
        pending.run(name, shell).await
    }
}

/// A lone CR ends a line too, or a file saved that way would be one comment that does nothing.
fn lines(text: impl Read) -> impl Iterator<Item = io::Result<String>> {
    BufReader::new(text).lines().flat_map(|line| match line {
        Ok(line) => line.split('\r').map(|part| Ok(part.to_owned())).collect(),
        Err(error) => vec![Err(error)],
    })
}

/// Lines that have not run yet.
#[derive(Default)]
struct Pending {
    sql: String,
    first_line: usize,
}

impl Pending {
    fn push(&mut self, line: &str, number: usize) {
        if self.sql.is_empty() {
            self.first_line = number;
        }
        self.sql.extend([line, "\n"]);
    }

    async fn run(self, name: &str, shell: &Shell) -> Result<(), Failure> {
        let at = |offset: usize, failure: Failure| {
            let line = self.first_line + self.sql[..offset].matches('\n').count();
            failure.at(format_args!("{name}:{line}"))
        };
        for bytes in
            statements::split(&self.sql, shell.dialect()).map_err(|error| at(0, error.into()))?
        {
            let start = bytes.start;
            shell
                .run_statement(&self.sql[bytes])
                .await
                .map_err(|failure| at(start, failure))?;
        }
        Ok(())
    }
}
