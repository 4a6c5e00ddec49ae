//! Seeded random columns of every type.

use std::sync::Arc;

use datafusion::arrow::array::*;
use datafusion::arrow::buffer::{Buffer, NullBuffer, OffsetBuffer};
use datafusion::arrow::compute::{cast, take};
use datafusion::arrow::datatypes::DataType::{self, *};
use datafusion::arrow::datatypes::{Field, Fields, Int32Type, TimeUnit, i256};
use parquet::basic::{Compression, Encoding};
use rand::prelude::*;

pub struct Generator(pub StdRng);

impl Generator {
    pub fn new(seed: u64) -> Self {
        Self(StdRng::seed_from_u64(seed))
    }

    pub fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices.choose(&mut self.0).unwrap().clone()
    }

    pub fn flat_types() -> Vec<DataType> {
        let dictionary = |keys, values| Dictionary(Box::new(keys), Box::new(values));
        vec![
            Boolean,
            Int8,
            Int16,
            Int32,
            Int64,
            UInt8,
            UInt16,
            UInt32,
            UInt64,
            Float16,
            Float32,
            Float64,
            Decimal32(9, 2),
            Decimal64(18, 4),
            Decimal128(9, 2),
            Decimal128(15, 2),
            Decimal128(20, 0),
            Decimal128(38, 6),
            Decimal256(18, 1),
            Decimal256(76, 10),
            Date32,
            Date64,
            Time32(TimeUnit::Millisecond),
            Time64(TimeUnit::Nanosecond),
            Timestamp(TimeUnit::Microsecond, Some("UTC".into())),
            Timestamp(TimeUnit::Second, None),
            Duration(TimeUnit::Millisecond),
            Utf8,
            LargeUtf8,
            Utf8View,
            Binary,
            LargeBinary,
            BinaryView,
            FixedSizeBinary(3),
            FixedSizeBinary(80),
            dictionary(Int32, Utf8),
            dictionary(UInt16, LargeBinary),
            dictionary(Int64, Float64),
            Null,
        ]
    }

    pub fn field(&mut self, name: &str, depth: usize) -> Field {
        let data_type = match if depth == 0 {
            9
        } else {
            self.0.random_range(0..9)
        } {
            0 | 1 => List(self.field("item", depth - 1).into()),
            2 => LargeList(self.field("element", depth - 1).into()),
            3 => FixedSizeList(self.field("item", depth - 1).into(), self.pick(&[1, 3, 8])),
            4 => Struct(
                (0..self.0.random_range(1..4))
                    .map(|n| self.field(&format!("f{n}"), depth - 1))
                    .collect(),
            ),
            5 => {
                let entries = vec![
                    Field::new("key", self.pick(&[Utf8, Int32]), false),
                    self.field("value", depth - 1),
                ];
                Map(
                    Field::new("entries", Struct(entries.into()), false).into(),
                    false,
                )
            }
            _ => self.pick(&Self::flat_types()),
        };
        let nullable = data_type == Null || self.0.random_bool(0.7);
        Field::new(name, data_type, nullable)
    }

    /// A slice of a longer array, so that no buffer starts at its first item.
    pub fn array(&mut self, field: &Field, len: usize) -> ArrayRef {
        let skipped = self.pick(&[0, 1, 5, 8, 13]);
        let whole = len + skipped + self.pick(&[0, 3]);
        let share = if field.is_nullable() {
            self.pick(&[0.0, 0.0, 0.01, 0.3, 0.95, 1.0])
        } else {
            0.0
        };
        let run = self.pick(&[1, 1, 40]);
        let valid: Vec<_> = (0..whole.div_ceil(run))
            .flat_map(|_| vec![!self.0.random_bool(share); run])
            .take(whole)
            .collect();
        self.whole_array(
            field.data_type(),
            whole,
            (share > 0.0).then(|| valid.into()),
        )
        .slice(skipped, len)
    }

    fn whole_array(
        &mut self,
        data_type: &DataType,
        len: usize,
        nulls: Option<NullBuffer>,
    ) -> ArrayRef {
        let longest = if len > 2000 {
            2
        } else {
            self.pick(&[0, 2, 2, 5, 20])
        };
        // NULL lists span items too, which must stay hidden.
        let mut lengths = || {
            (0..len)
                .map(|_| self.0.random_range(0..=longest))
                .collect::<Vec<usize>>()
        };
        match data_type {
            Null => new_null_array(data_type, len),
            List(item) | LargeList(item) => {
                let offsets = OffsetBuffer::<i32>::from_lengths(lengths());
                let items = self.array(item, offsets[len] as usize);
                cast(
                    &ListArray::new(item.clone(), offsets, items, nulls),
                    data_type,
                )
                .unwrap()
            }
            Map(entries, _) => {
                let offsets = OffsetBuffer::<i32>::from_lengths(lengths());
                let pairs = self
                    .array(entries, offsets[len] as usize)
                    .as_struct()
                    .clone();
                Arc::new(MapArray::new(entries.clone(), offsets, pairs, nulls, false))
            }
            FixedSizeList(item, width) => Arc::new(FixedSizeListArray::new(
                item.clone(),
                *width,
                self.array(item, len * *width as usize),
                nulls,
            )),
            Struct(fields) => Arc::new(self.structs(fields, len, nulls)),
            Dictionary(_, values) => {
                let count = self.pick(&[1, 7, 300]);
                let keys = Int32Array::new(
                    (0..len)
                        .map(|_| self.0.random_range(0..count as i32))
                        .collect(),
                    nulls,
                );
                cast(
                    &DictionaryArray::<Int32Type>::new(keys, self.values(values, count)),
                    data_type,
                )
                .unwrap()
            }
            _ => {
                let count = self.pick(&[1, 3, 200, len.max(1), len.max(1)]);
                let run = self.pick(&[1, 1, 30]);
                let picks: Vec<_> = (0..len.div_ceil(run))
                    .flat_map(|_| vec![self.0.random_range(0..count as u32); run])
                    .take(len)
                    .collect();
                take(
                    &self.values(data_type, count),
                    &UInt32Array::new(picks.into(), nulls),
                    None,
                )
                .unwrap()
            }
        }
    }

    fn structs(&mut self, fields: &Fields, len: usize, nulls: Option<NullBuffer>) -> StructArray {
        StructArray::new(
            fields.clone(),
            fields.iter().map(|field| self.array(field, len)).collect(),
            nulls,
        )
    }

    /// Values over the type's whole range, with no NULLs.
    pub fn values(&mut self, data_type: &DataType, len: usize) -> ArrayRef {
        let rng = &mut self.0;
        let plain: ArrayRef = match data_type {
            Boolean => Arc::new(
                (0..len)
                    .map(|_| Some(rng.random::<bool>()))
                    .collect::<BooleanArray>(),
            ),
            Utf8 | LargeUtf8 | Utf8View => {
                let (start, longest) = (
                    ["", "a shared start: "].choose(rng).unwrap(),
                    *[3, 14, 90].choose(rng).unwrap(),
                );
                let letters = ['a', 'b', 'z', ' ', 'é', '語', '🦀', '\u{7f}'];
                let text = |_| {
                    start
                        .chars()
                        .chain(
                            (0..rng.random_range(0..longest))
                                .map(|_| *letters.choose(rng).unwrap()),
                        )
                        .collect::<String>()
                };
                Arc::new(StringArray::from_iter_values((0..len).map(text)))
            }
            Binary | LargeBinary | BinaryView => {
                let bytes = |_| {
                    (0..rng.random_range(0..80))
                        .map(|_| *[0, 1, 0x7f, 0x80, 0xff, 0xff].choose(rng).unwrap())
                        .collect::<Vec<u8>>()
                };
                Arc::new(BinaryArray::from_iter_values((0..len).map(bytes)))
            }
            Float16 | Float32 | Float64 => {
                let odd = [
                    0.0,
                    -0.0,
                    f64::INFINITY,
                    f64::NEG_INFINITY,
                    *[1.0, 1.0, f64::NAN, -f64::NAN].choose(rng).unwrap(),
                ];
                let number = |_| {
                    if rng.random_bool(0.02) {
                        *odd.choose(rng).unwrap()
                    } else {
                        rng.random_range(-50.0..50.0)
                    }
                };
                Arc::new(Float64Array::from_iter_values((0..len).map(number)))
            }
            Decimal32(precision, _)
            | Decimal64(precision, _)
            | Decimal128(precision, _)
            | Decimal256(precision, _) => {
                let (most, size) = (
                    10i128.pow((*precision).min(38).into()),
                    data_type.primitive_width().unwrap(),
                );
                let widen = i256::from_i128(if *precision > 38 { 10i128.pow(38) } else { 1 });
                let bytes = (0..len).flat_map(|_| {
                    (i256::from_i128(rng.random_range(1 - most..most)) * widen).to_le_bytes()
                        [..size]
                        .to_vec()
                });
                return from_bytes(data_type, len, bytes.collect());
            }
            _ => {
                let size = if let FixedSizeBinary(size) = data_type {
                    *size as usize
                } else {
                    data_type.primitive_width().unwrap()
                };
                let random_bytes = *[1, 2, size].choose(rng).unwrap();
                return from_bytes(
                    data_type,
                    len,
                    (0..len * size)
                        .map(|at| {
                            if at % size < random_bytes {
                                rng.random()
                            } else {
                                0
                            }
                        })
                        .collect(),
                );
            }
        };
        cast(&plain, data_type).unwrap()
    }

    /// Rows of `width` floats that do not compress much, as a model's are.
    pub fn embeddings(&mut self, rows: usize, width: usize) -> ArrayRef {
        let values = Float32Array::from_iter_values(
            (0..rows * width).map(|_| self.0.random::<f32>() - self.0.random::<f32>()),
        );
        lists(Arc::new(values), vec![width; rows])
    }
}

fn from_bytes(data_type: &DataType, len: usize, bytes: Vec<u8>) -> ArrayRef {
    make_array(
        ArrayData::builder(data_type.clone())
            .len(len)
            .add_buffer(Buffer::from_slice_ref(bytes))
            .build()
            .unwrap(),
    )
}

pub fn lists(items: ArrayRef, lengths: impl IntoIterator<Item = usize>) -> ArrayRef {
    let item = Field::new_list_field(items.data_type().clone(), true);
    Arc::new(ListArray::new(
        item.into(),
        OffsetBuffer::from_lengths(lengths),
        items,
        None,
    ))
}

/// `GPU_SINK_SEEDS=first..end` runs other or more cases.
pub fn seeds(default: std::ops::Range<u64>) -> std::ops::Range<u64> {
    let given = std::env::var("GPU_SINK_SEEDS").ok();
    given
        .as_ref()
        .and_then(|text| text.split_once(".."))
        .map_or(default, |(first, end)| {
            first.parse().unwrap()..end.parse().unwrap()
        })
}

/// Each encoding that is not a default, with the types that take it.
pub fn encodings() -> Vec<(Encoding, Vec<DataType>)> {
    use DataType::*;
    let integers = vec![
        Int8,
        UInt16,
        Int32,
        UInt32,
        Int64,
        UInt64,
        Decimal128(15, 2),
    ];
    let (fixed, strings) = (
        vec![Float16, FixedSizeBinary(3), Decimal128(38, 6)],
        vec![Utf8, BinaryView],
    );
    vec![
        (Encoding::RLE, vec![Boolean]),
        (Encoding::DELTA_BINARY_PACKED, integers.clone()),
        (
            Encoding::BYTE_STREAM_SPLIT,
            [integers, fixed.clone(), vec![Float32, Float64]].concat(),
        ),
        (Encoding::DELTA_LENGTH_BYTE_ARRAY, strings.clone()),
        (Encoding::DELTA_BYTE_ARRAY, [strings, fixed].concat()),
    ]
}

/// Every codec that an input file can have.
pub fn codecs() -> [Compression; 7] {
    use Compression::*;
    [
        UNCOMPRESSED,
        SNAPPY,
        LZ4,
        LZ4_RAW,
        ZSTD(Default::default()),
        GZIP(Default::default()),
        BROTLI(Default::default()),
    ]
}
