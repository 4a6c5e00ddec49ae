//! Carries the write's task node in Ballista's plans.

use std::sync::Arc;

use ballista_core::serde::BallistaPhysicalExtensionCodec;
use datafusion::common::{Result, internal_err, not_impl_err};
use datafusion::execution::TaskContext;
use datafusion::physical_plan::ExecutionPlan;
use datafusion_gpu_sink::cluster::WriteTaskExec;
use datafusion_proto::physical_plan::{
    ComposedPhysicalExtensionCodec, PhysicalExtensionCodec, PhysicalProtoConverterExtension,
};

/// Ballista's own codec and [`WriteTaskCodec`]. Client, scheduler and executors must all use it.
pub fn physical_codec() -> Arc<dyn PhysicalExtensionCodec> {
    let ballista = Arc::new(BallistaPhysicalExtensionCodec::default());
    Arc::new(ComposedPhysicalExtensionCodec::new(vec![
        ballista,
        Arc::new(WriteTaskCodec),
    ]))
}

/// Encodes [`WriteTaskExec`] and nothing else.
#[derive(Debug)]
pub struct WriteTaskCodec;

impl PhysicalExtensionCodec for WriteTaskCodec {
    fn try_decode(
        &self,
        bytes: &[u8],
        inputs: &[Arc<dyn ExecutionPlan>],
        _: &TaskContext,
        _: &dyn PhysicalProtoConverterExtension,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let [input] = inputs else {
            return internal_err!("WriteTaskExec has one input");
        };
        Ok(Arc::new(WriteTaskExec::from_bytes(
            bytes,
            Arc::clone(input),
        )?))
    }

    fn try_encode(
        &self,
        node: Arc<dyn ExecutionPlan>,
        bytes: &mut Vec<u8>,
        _: &dyn PhysicalProtoConverterExtension,
    ) -> Result<()> {
        let Some(task) = node.downcast_ref::<WriteTaskExec>() else {
            return not_impl_err!("{} cannot be sent to a cluster", node.name());
        };
        bytes.extend(task.to_bytes()?);
        Ok(())
    }
}
