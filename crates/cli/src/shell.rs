//! Runs statements and backslash commands through datafusion-cli, and prints their results.

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use async_trait::async_trait;
use datafusion::config::Dialect;
use datafusion::error::{DataFusionError, Result};
use datafusion::execution::{SessionState, TaskContext};
use datafusion::logical_expr::LogicalPlan;
use datafusion::prelude::{DataFrame, SessionContext};
use datafusion::sql::parser::Statement;
use datafusion_cli::cli_context::CliSessionContext;
use datafusion_cli::command::{Command, OutputFormat};
use datafusion_cli::exec::exec_from_commands;
use datafusion_cli::object_storage::instrumented::InstrumentedObjectStoreRegistry;
use datafusion_cli::print_options::PrintOptions;
use datafusion_gpu_sink::{PartitionedBy, ProgressListener, name_damaged_file};
use object_store::ObjectStore;
use url::Url;

use crate::args::Args;
use crate::failure::Failure;
use crate::script::Script;
use crate::signals::Signals;
use crate::{Adapt, context, secrets, statements};

/// Far above real use, and low enough to catch a file that includes itself.
const MAX_INCLUDE_DEPTH: usize = 16;
/// How long the tasks of a stopped statement are waited for.
const CLEANUP_LIMIT: Duration = Duration::from_secs(60);

const NOT_RUN: &str = "the statement was only planned";

pub struct Shell {
    ctx: SessionContext,
    print: PrintOptions,
    listener: Arc<ProgressListener>,
    signals: Signals,
    include_depth: usize,
}

impl Shell {
    pub async fn new(
        args: &Args,
        listener: ProgressListener,
        signals: Signals,
        adapt: impl Adapt,
    ) -> Result<Self> {
        let stores = Arc::new(
            InstrumentedObjectStoreRegistry::new().with_profile_mode(args.object_store_profiling),
        );
        let listener = Arc::new(listener);
        let ctx = context::build(args, Arc::clone(&stores), Arc::clone(&listener), adapt).await?;
        let print = PrintOptions {
            format: args.format,
            quiet: args.quiet,
            maxrows: args.maxrows,
            color: args.color,
            instrumented_registry: stores,
        };
        Ok(Self {
            ctx,
            print,
            listener,
            signals,
            include_depth: 0,
        })
    }

    pub fn dialect(&self) -> Dialect {
        self.ctx
            .state_ref()
            .read()
            .config_options()
            .sql_parser
            .dialect
    }

    pub fn color(&self) -> bool {
        self.print.color
    }

    /// Runs the statements of `text` until one fails.
    pub async fn run_sql(&self, text: &str) -> Result<(), Failure> {
        for bytes in statements::split(text, self.dialect())? {
            self.run_statement(&text[bytes]).await?;
        }
        Ok(())
    }

    pub async fn run_statement(&self, text: &str) -> Result<(), Failure> {
        // datafusion-cli takes only text, and no text gets a quoted key through DataFusion's planner.
        // So it plans the COPY without keys, and `Keyed` adds them to the plan.
        let dialect = self.dialect();
        let mut statement = self.ctx.state().sql_to_statement(text, &dialect)?;
        let keys = PartitionedBy::take(&mut statement);
        let text = if keys.is_empty() {
            text.to_owned()
        } else {
            statements::without_partitioned_by(text, dialect)?
        };
        if let Statement::Explain(explain) = &statement
            && explain.options.analyze
            && matches!(*explain.statement, Statement::CopyTo(_))
        {
            self.register_store(statements::explained_copy(&text, dialect)?)
                .await?;
        }
        let ctx = Keyed {
            ctx: &self.ctx,
            keys: Some(keys),
        };
        let holders = Arc::strong_count(&self.listener);
        match self
            .signals
            .guard(exec_from_commands(&ctx, vec![text], &self.print))
            .await
        {
            Ok(Ok(())) => Ok(()),
            Ok(Err(error)) => Err(name_damaged_file(&self.ctx, &statement, error).await.into()),
            Err(signal) => {
                // A write that runs on a task, as under EXPLAIN ANALYZE, cleans up after the
                // statement is gone, and needs the runtime for it. It lets go of the listener last.
                let deadline = Instant::now() + CLEANUP_LIMIT;
                while Arc::strong_count(&self.listener) > holders && Instant::now() < deadline {
                    tokio::time::sleep(Duration::from_millis(10)).await;
                }
                Err(Failure::Stopped(signal))
            }
        }
    }

    /// datafusion-cli registers a target's store only on its way to running a bare COPY.
    async fn register_store(&self, copy: &str) -> Result<()> {
        let ctx = Keyed {
            ctx: &self.ctx,
            keys: None,
        };
        match exec_from_commands(&ctx, vec![copy.to_owned()], &self.print).await {
            Err(DataFusionError::Execution(message)) if message == NOT_RUN => Ok(()),
            outcome => outcome,
        }
    }

    /// Runs a command such as `\d`, given without its backslash.
    pub async fn run_command(&mut self, text: &str) -> Result<(), Failure> {
        let unknown = |()| {
            Failure::Error(format!(
                "\\{} is not a command; \\? lists them",
                text.trim()
            ))
        };
        let words: Vec<_> = text.split_whitespace().collect();
        match words.join(" ").parse().map_err(unknown)? {
            Command::Quit => return Err(Failure::Quit),
            Command::Include(Some(path)) => self.include(Path::new(&path)).await?,
            Command::OutputFormat(None) => println!("Output format is {:?}.", self.print.format),
            Command::OutputFormat(Some(setting)) => {
                setting
                    .parse::<OutputFormat>()
                    .map_err(unknown)?
                    .execute(&mut self.print)?;
            }
            command => command.execute(&self.ctx, &mut self.print).await?,
        }
        Ok(())
    }

    async fn include(&mut self, path: &Path) -> Result<(), Failure> {
        if self.include_depth == MAX_INCLUDE_DEPTH {
            return Err(Failure::Error(format!(
                "\\i is nested more than {MAX_INCLUDE_DEPTH} files deep"
            )));
        }
        let script = Script::open(path)?;
        self.include_depth += 1;
        let outcome = Box::pin(script.run(self)).await;
        self.include_depth -= 1;
        outcome
    }
}

/// The session as datafusion-cli sees it for one statement.
struct Keyed<'a> {
    ctx: &'a SessionContext,
    /// Absent where the statement is only to be planned.
    keys: Option<PartitionedBy>,
}

#[async_trait]
impl CliSessionContext for Keyed<'_> {
    fn task_ctx(&self) -> Arc<TaskContext> {
        self.ctx.task_ctx()
    }

    fn session_state(&self) -> SessionState {
        self.ctx.state()
    }

    fn register_object_store(
        &self,
        url: &Url,
        store: Arc<dyn ObjectStore>,
    ) -> Option<Arc<dyn ObjectStore>> {
        self.ctx.register_object_store(url, store)
    }

    fn register_table_options_extension_from_scheme(&self, scheme: &str) {
        self.ctx
            .register_table_options_extension_from_scheme(scheme);
    }

    async fn execute_logical_plan(&self, mut plan: LogicalPlan) -> Result<DataFrame> {
        let Some(keys) = &self.keys else {
            return Err(DataFusionError::Execution(NOT_RUN.to_owned()));
        };
        secrets::hide_store_options(&mut plan);
        keys.resolve(&mut plan, &self.ctx.copied_config().options().sql_parser)?;
        self.ctx.execute_logical_plan(plan).await
    }
}
