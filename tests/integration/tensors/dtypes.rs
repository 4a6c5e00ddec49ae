//! Names of dtypes, and conversions between them.

use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::DataType;
use half::{bf16, f16};
use rand::prelude::*;

use super::*;

#[test]
fn names_are_read_as_people_type_them() {
    for name in [
        "float32",
        "f32",
        " Float32 ",
        "torch.float32",
        "torch.float",
        "np.float32",
        "FP32",
    ] {
        assert_eq!(name.parse::<DType>().unwrap(), DType::Float32, "{name}");
    }
    assert_eq!("half".parse::<DType>().unwrap(), DType::Float16);
    assert_eq!("bf16".parse::<DType>().unwrap(), DType::BFloat16);
    for dtype in DType::ALL {
        assert_eq!(dtype.to_string().parse::<DType>().unwrap(), *dtype);
    }
    assert_mentions(
        &"float".parse::<DType>().unwrap_err().to_string(),
        &["'float'", "float32, float64"],
    );
    assert_eq!(" Binary".parse::<FileFormat>().unwrap(), FileFormat::Binary);
}

#[tokio::test]
async fn a_mismatch_warns_or_is_refused() {
    let files = Files::new();
    files.put_column("a.parquet", vectors(0..4, 2));
    let strict = |dtype| LoadOptions {
        strict: true,
        ..LoadOptions::new(dtype)
    };
    assert_eq!(
        files
            .plan(&["a.parquet"], &strict(DType::Float32))
            .await
            .unwrap()
            .warning(),
        None
    );
    let plan = files
        .plan(&["a.parquet"], &LoadOptions::new(DType::Float16))
        .await
        .unwrap();
    assert_mentions(plan.warning().unwrap(), &["'v'", "float32", "float16"]);
    assert_mentions(
        &files.refusal(&["a.parquet"], &strict(DType::Float16)).await,
        &["a.parquet", "'v'", "strict"],
    );
}

#[tokio::test]
async fn floats_round_to_the_nearest() {
    let files = Files::new();
    let mut random = StdRng::seed_from_u64(1);
    let halves = (0..=u16::MAX)
        .step_by(23)
        .map(f16::from_bits)
        .filter(|half| !half.is_nan());
    let halves: Vec<_> = halves.chain([f16::INFINITY, f16::MAX]).collect();
    let ties = halves
        .iter()
        .map(|half| (half.to_f32() + f16::from_bits(half.to_bits() + 1).to_f32()) / 2.0);
    let others = (0..2000).map(|_| f32::from_bits(random.random()));
    let edges = [
        65519.9,
        65520.0,
        2.9802322e-8,
        2.9802326e-8,
        1.003_906_3,
        f32::MAX,
        f32::NEG_INFINITY,
    ];
    let values: Vec<_> = ties
        .chain(others)
        .chain(edges)
        .filter(|value| !value.is_nan())
        .collect();
    let put = |column: ArrayRef| {
        files.put(
            "a.parquet",
            &encode(&[("v", column)], WriterProperties::builder()),
        )
    };

    put(Arc::new(Float32Array::from(values.clone())));
    let as_half: Vec<_> = values.iter().copied().map(f16::from_f32).collect();
    files
        .expect(
            &["a.parquet"],
            &LoadOptions::new(DType::Float16),
            &[values.len()],
            &as_half,
        )
        .await;
    let as_brain: Vec<_> = values.iter().copied().map(bf16::from_f32).collect();
    files
        .expect(
            &["a.parquet"],
            &LoadOptions::new(DType::BFloat16),
            &[values.len()],
            &as_brain,
        )
        .await;

    put(Arc::new(Float16Array::from(halves.clone())));
    let widened: Vec<_> = halves.iter().map(|half| half.to_f64()).collect();
    files
        .expect(
            &["a.parquet"],
            &LoadOptions::new(DType::Float64),
            &[halves.len()],
            &widened,
        )
        .await;

    put(Arc::new(UInt64Array::from(vec![u64::MAX, (1 << 24) + 1])));
    files
        .expect(
            &["a.parquet"],
            &float32(),
            &[2],
            &[u64::MAX as f32, 16_777_216.0],
        )
        .await;
    put(Arc::new(Float32Array::from(vec![f32::NAN])));
    for device in PLACES {
        let tensor = files
            .load(&["a.parquet"], &LoadOptions::new(DType::Float16), device)
            .await;
        assert!(tensor.unwrap().to_vec::<f16>().unwrap()[0].is_nan());
    }
}

/// The ends of the range load, and the numbers just outside it do not.
async fn check_range<T: Element + TryFrom<i128> + PartialEq + Debug>(least: i128, most: i128) {
    let (files, options) = (Files::new(), LoadOptions::new(T::DTYPE));
    for value in [least - 1, least, most, most + 1] {
        let columns = [
            i64::try_from(value)
                .ok()
                .map(|value| Arc::new(Int64Array::from(vec![0, value])) as ArrayRef),
            u64::try_from(value)
                .ok()
                .map(|value| Arc::new(UInt64Array::from(vec![0, value])) as _),
            u32::try_from(value)
                .ok()
                .map(|value| Arc::new(UInt32Array::from(vec![0, value])) as _),
            i8::try_from(value)
                .ok()
                .map(|value| Arc::new(Int8Array::from(vec![0, value])) as _),
            (value as f64 as i128 == value)
                .then(|| Arc::new(Float64Array::from(vec![0.0, value as f64])) as _),
        ];
        for column in columns.into_iter().flatten() {
            files.put_column("a.parquet", column);
            let complaint = ["a.parquet", "'v'", "does not fit", "in row 1"];
            match T::try_from(value).ok() {
                Some(fits) => {
                    files
                        .expect(&["a.parquet"], &options, &[2], &[T::default(), fits])
                        .await
                }
                None => {
                    files
                        .expect_failure(&["a.parquet"], &options, &complaint)
                        .await
                }
            }
        }
    }
}

#[tokio::test]
async fn an_integer_dtype_takes_only_what_fits() {
    macro_rules! check {
        ($($rust:ty),*) => { $(check_range::<$rust>(<$rust>::MIN.into(), <$rust>::MAX.into()).await;)* };
    }
    check!(i8, i16, i32, i64, u8, u16, u32, u64);

    let files = Files::new();
    for unfit in [0.5, f64::NAN, f64::INFINITY] {
        let values = (0..300).map(|row| if row == 133 || row > 200 { unfit } else { 1.0 });
        let b: ArrayRef = Arc::new(Float64Array::from_iter_values(values));
        let a = cast(&crate::support::ids(300), &DataType::Int32).unwrap();
        files.put("a.parquet", &encode(&[("a", a), ("b", b)], small_pages()));
        let complaint = ["column 'b'", "does not fit int32 in row 133"];
        files
            .expect_failure(
                &["a.parquet"],
                &of_columns(DType::Int32, &["a", "b"]),
                &complaint,
            )
            .await;
    }
}
