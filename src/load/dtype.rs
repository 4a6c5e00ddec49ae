//! The types that a tensor's elements can have.

use std::fmt;
use std::str::FromStr;

use datafusion::common::{DataFusionError, Result, plan_datafusion_err};
use half::{bf16, f16};

/// A Rust type that a tensor can be read as.
pub trait Element: sealed::Plain {
    /// The dtype of such a tensor.
    const DTYPE: DType;
}

mod sealed {
    /// A number, of which any bits are a value.
    pub trait Plain: Copy + Default {
        fn read(bytes: &[u8]) -> Self;
        fn write(self, bytes: &mut [u8]);
    }
}

macro_rules! dtypes {
    ($($variant:ident $rust:ident $name:literal $($alias:literal)*,)*) => {
        /// The type of a tensor's elements, which are little-endian.
        ///
        /// It parses from the names of NumPy, PyTorch and Rust in any letter case: `float32`,
        /// `torch.float32`, `f32`, `half`.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum DType {
            $(#[doc = $name] $variant,)*
        }

        impl DType {
            /// Every dtype.
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// The bytes of one element.
            pub fn size(self) -> usize {
                match self {
                    $(Self::$variant => size_of::<$rust>(),)*
                }
            }

            fn names(self) -> &'static [&'static str] {
                match self {
                    $(Self::$variant => &[$name, stringify!($rust) $(, $alias)*],)*
                }
            }
        }

        $(impl Element for $rust {
            const DTYPE: DType = DType::$variant;
        }

        impl sealed::Plain for $rust {
            #[inline]
            fn read(bytes: &[u8]) -> Self {
                Self::from_le_bytes(bytes.try_into().expect("one element's bytes"))
            }

            #[inline]
            fn write(self, bytes: &mut [u8]) {
                bytes.copy_from_slice(&self.to_le_bytes());
            }
        })*
    };
}

dtypes! {
    Int8 i8 "int8",
    Int16 i16 "int16" "short",
    Int32 i32 "int32",
    Int64 i64 "int64" "long",
    UInt8 u8 "uint8",
    UInt16 u16 "uint16",
    UInt32 u32 "uint32",
    UInt64 u64 "uint64",
    Float16 f16 "float16" "fp16" "half",
    BFloat16 bf16 "bfloat16",
    Float32 f32 "float32" "fp32" "single",
    Float64 f64 "float64" "fp64" "double",
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.names()[0])
    }
}

impl FromStr for DType {
    type Err = DataFusionError;

    fn from_str(text: &str) -> Result<Self> {
        let lower = text.trim().to_ascii_lowercase();
        let name = match (lower.as_str(), lower.split_once('.')) {
            // On their own, `float` and `int` have 64 bits in NumPy and 32 in PyTorch.
            ("torch.float", _) => "float32",
            ("torch.int", _) => "int32",
            (_, Some(("torch" | "numpy" | "np" | "cupy" | "cp", name))) | (name, _) => name,
        };
        let found = Self::ALL.iter().find(|dtype| dtype.names().contains(&name));
        found.copied().ok_or_else(|| {
            let known: Vec<_> = Self::ALL.iter().map(Self::to_string).collect();
            plan_datafusion_err!("'{text}' is not a dtype; use one of {}", known.join(", "))
        })
    }
}
