//! Keeps a COPY's credentials out of plans and logs, where DataFusion prints every option.

use std::sync::Arc;

use datafusion::logical_expr::{LogicalPlan, PlanType, ToStringifiedPlan};

/// Options in any other namespace describe an object store.
const WRITER_NAMESPACES: [&str; 3] = ["format.", "execution.", "gpu."];

/// Removes the options of an object store, which must be registered by now.
pub fn hide_store_options(plan: &mut LogicalPlan) {
    match plan {
        LogicalPlan::Copy(copy) => copy.options.retain(|name, _| {
            WRITER_NAMESPACES
                .iter()
                .any(|prefix| name.starts_with(prefix))
        }),
        LogicalPlan::Analyze(analyze) => hide_store_options(Arc::make_mut(&mut analyze.input)),
        LogicalPlan::Explain(explain) => {
            hide_store_options(Arc::make_mut(&mut explain.plan));
            explain.stringified_plans =
                vec![explain.plan.to_stringified(PlanType::InitialLogicalPlan)];
        }
        _ => {}
    }
}
