//! Flattens a schema into numbered Arrow nodes, and the way through them to each leaf.

use datafusion::arrow::array::new_null_array;
use datafusion::arrow::datatypes::{DataType, Field, Schema};

use crate::cuda::abi::*;
use crate::engine::weight_of;
use crate::format::{Leaf, child_fields};

/// A `Step` whose arrays are still a node's number.
#[derive(Clone, Copy)]
pub struct PathStep {
    pub node: usize,
    pub step: Step,
}

impl PathStep {
    pub fn is_list(&self) -> bool {
        matches!(self.step.kind, STEP_LIST | STEP_FIXED_LIST)
    }
}

/// The last step is the leaf's own node.
pub struct LeafPath {
    pub steps: Vec<PathStep>,
    data_type: DataType,
}

impl LeafPath {
    pub fn is_eight_bit(&self) -> bool {
        matches!(self.data_type, DataType::Int8 | DataType::UInt8)
    }

    /// What a value weighs, but for the bytes of a string.
    pub fn value_weight(&self) -> u32 {
        weight_of(&new_null_array(&self.data_type, 1)) as u32
    }

    pub fn has_constant_weight(&self) -> bool {
        self.string_reading().is_none() && !self.steps.iter().any(PathStep::is_list)
    }

    /// How to read this leaf if it is of strings, and the size of their offsets.
    pub fn string_reading(&self) -> Option<(u32, u32)> {
        use DataType::*;
        match self.data_type {
            Utf8 | Binary => Some((READ_STRING, 4)),
            LargeUtf8 | LargeBinary => Some((READ_STRING, 8)),
            Utf8View | BinaryView => Some((READ_VIEW, 0)),
            _ => None,
        }
    }

    /// How to read this leaf into values of `value_size` bytes, and the size of what is read.
    pub fn reading(&self, leaf: &Leaf, value_size: usize) -> (u32, u32) {
        use DataType::*;
        if let Some(reading) = self.string_reading() {
            return reading;
        }
        let size = self.data_type.primitive_width().unwrap_or(value_size);
        let read = match &self.data_type {
            Boolean => READ_BIT,
            _ if leaf.order == crate::format::ValueOrder::DecimalBytes => READ_BIG_ENDIAN,
            _ if size == value_size => READ_SAME,
            UInt8 | UInt16 => READ_UNSIGNED,
            _ => READ_SIGNED,
        };
        (read, size as u32)
    }
}

/// Nodes are numbered parent first, through the columns that go to the device.
pub struct Columns {
    /// The paths to each column's leaves, or why it stays on the host.
    pub paths: Vec<Result<Vec<LeafPath>, String>>,
    pub nodes: usize,
}

impl Columns {
    pub fn new(schema: &Schema) -> Self {
        let mut nodes = 0;
        let plan = |field: &Field| {
            let (mut paths, mut next) = (Vec::new(), nodes);
            walk(
                field.data_type(),
                field.is_nullable(),
                Vec::new(),
                &mut next,
                &mut paths,
            )?;
            nodes = next;
            Ok(paths)
        };
        let paths = schema
            .fields()
            .iter()
            .map(AsRef::as_ref)
            .map(plan)
            .collect();
        Self { paths, nodes }
    }

    pub fn on_device(&self) -> impl Iterator<Item = bool> {
        self.paths.iter().map(Result::is_ok)
    }
}

/// The name of each column that the CPU engine has to encode, and why.
pub fn host_reasons(schema: &Schema) -> Vec<(String, String)> {
    let reasons = Columns::new(schema).paths.into_iter().map(Result::err);
    schema
        .fields()
        .iter()
        .zip(reasons)
        .filter_map(|(field, reason)| Some((field.name().clone(), reason?)))
        .collect()
}

fn walk(
    data_type: &DataType,
    nullable: bool,
    mut steps: Vec<PathStep>,
    next: &mut usize,
    paths: &mut Vec<LeafPath>,
) -> Result<(), String> {
    use DataType::*;
    let (kind, size) = match data_type {
        List(_) | Map(..) => (STEP_LIST, 4),
        LargeList(_) => (STEP_LIST, 8),
        FixedSizeList(_, width) => (STEP_FIXED_LIST, *width as u32),
        Dictionary(keys, _) => (STEP_DICTIONARY, keys.primitive_width().unwrap_or(0) as u32),
        Null if nullable => (STEP_NULL, 0),
        Null | Interval(_) => return Err(format!("no kernel reads {data_type}")),
        _ => (STEP_INTO, 0),
    };
    // A dictionary's key and its value may each be NULL, and share one level.
    let levels = u32::from(nullable && kind != STEP_DICTIONARY);
    steps.push(PathStep {
        node: *next,
        step: Step {
            arrays: 0,
            kind,
            size,
            nullable: nullable.into(),
            levels,
        },
    });
    *next += 1;
    match (data_type, child_fields(data_type)) {
        (Dictionary(_, values), _) => walk(values, nullable, steps, next, paths)?,
        (_, []) => paths.push(LeafPath {
            steps,
            data_type: data_type.clone(),
        }),
        (_, children) => {
            for child in children {
                // A map's entries are the repeated group itself, which is never optional.
                let nullable = child.is_nullable() && !matches!(data_type, Map(..));
                walk(child.data_type(), nullable, steps.clone(), next, paths)?;
            }
        }
    }
    Ok(())
}
