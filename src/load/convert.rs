//! Converts values between dtypes on the host. `kernels/tensor.cu` keeps to the same rules.

use half::{bf16, f16};

use super::{DType, Element};

/// Any value, exactly.
#[derive(Clone, Copy)]
enum Number {
    Signed(i64),
    Unsigned(u64),
    Float(f64),
}

trait Convert: Element {
    fn widen(self) -> Number;
    fn narrow(number: Number) -> Option<Self>;
}

macro_rules! integers {
    ($variant:ident: $($rust:ty),*) => {$(
        impl Convert for $rust {
            fn widen(self) -> Number {
                Number::$variant(self.into())
            }

            fn narrow(number: Number) -> Option<Self> {
                match number {
                    Number::Signed(value) => value.try_into().ok(),
                    Number::Unsigned(value) => value.try_into().ok(),
                    Number::Float(value) => {
                        num_traits::cast(value).filter(|whole| *whole as f64 == value)
                    }
                }
            }
        }
    )*};
}

macro_rules! floats {
    ($($rust:ty: $through:ty, $round:expr;)*) => {$(
        impl Convert for $rust {
            fn widen(self) -> Number {
                Number::Float(self.into())
            }

            fn narrow(number: Number) -> Option<Self> {
                Some($round(match number {
                    Number::Signed(value) => value as $through,
                    Number::Unsigned(value) => value as $through,
                    Number::Float(value) => value as $through,
                }))
            }
        }
    )*};
}

integers!(Signed: i8, i16, i32, i64);
integers!(Unsigned: u8, u16, u32, u64);
floats! {
    f16: f32, f16::from_f32;
    bf16: f32, bf16::from_f32;
    f32: f32, f32::from;
    f64: f64, f64::from;
}

/// Evaluates `$body` with `$rust` naming the Rust type of `$dtype`.
macro_rules! with_type {
    ($dtype:expr, $rust:ident => $body:expr) => {
        with_type!($dtype, $rust, $body, Int8 i8 Int16 i16 Int32 i32 Int64 i64 UInt8 u8 UInt16 u16
            UInt32 u32 UInt64 u64 Float16 f16 BFloat16 bf16 Float32 f32 Float64 f64)
    };
    ($dtype:expr, $rust:ident, $body:expr, $($variant:ident $each:ident)*) => {
        match $dtype {
            $(DType::$variant => {
                type $rust = $each;
                $body
            })*
        }
    };
}

/// Writes each of `values` to every `stride`th element of `out`, at any alignment. Fails with
/// the index of the first that does not fit.
pub fn convert(
    (from, values): (DType, &[u8]),
    (to, out): (DType, &mut [u8]),
    stride: usize,
) -> Result<(), usize> {
    if from == to && stride == 1 {
        out[..values.len()].copy_from_slice(values);
        return Ok(());
    }
    with_type!(from, From => with_type!(to, To => convert_as::<From, To>(values, out, stride)))
}

fn convert_as<From: Convert, To: Convert>(
    values: &[u8],
    out: &mut [u8],
    stride: usize,
) -> Result<(), usize> {
    let values = values.chunks_exact(size_of::<From>());
    let size = size_of::<To>();
    for (index, (value, slot)) in values.zip(out.chunks_mut(size * stride)).enumerate() {
        if From::DTYPE == To::DTYPE {
            // Keeps the bits of a NaN.
            slot[..size].copy_from_slice(value);
        } else {
            let number = From::read(value).widen();
            To::narrow(number).ok_or(index)?.write(&mut slot[..size]);
        }
    }
    Ok(())
}
