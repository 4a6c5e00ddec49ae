//! Memory that the caller supplies, and devices that fail.

use super::*;
use crate::devices::{get, is_own_emulator, set};

#[tokio::test]
async fn host_memory_is_filled_at_any_alignment() {
    let files = Files::new();
    files.put_column("a.parquet", vectors(0..150, 2));
    let plan = files
        .plan(&["a.parquet"], &LoadOptions::new(DType::Int16))
        .await
        .unwrap();
    let expected: Vec<u8> = (0..300).flat_map(i16::to_le_bytes).collect();
    assert_eq!(plan.fill_buffer(vec![0; 600]).await.unwrap(), expected);
    let error = plan.fill_buffer(vec![0; 599]).await.unwrap_err();
    assert_mentions(&error.to_string(), &["599 bytes", "(150, 2)", "600"]);

    let mut padded = vec![7u8; 602];
    // SAFETY: the bytes are inside the vector, which is left alone until they are filled.
    let inner = unsafe { Destination::host(padded.as_mut_ptr().add(1), 600) };
    plan.fill(inner).await.unwrap();
    assert_eq!(padded, [&[7], &expected[..], &[7]].concat());

    files.put_column("a.parquet", vectors(0..151, 2));
    let error = plan.fill_buffer(vec![0; 600]).await.unwrap_err();
    assert_mentions(&error.to_string(), &["a.parquet", "changed"]);
}

#[tokio::test]
async fn device_memory_is_checked_and_its_stream_waited_for() {
    if !is_own_emulator() {
        return;
    }
    let files = Files::new();
    files.put_column("a.parquet", vectors(0..150, 2));
    files.put("zeros.bin", &[0; 1208]);
    let plan = files.plan(&["a.parquet"], &float32()).await.unwrap();
    let zeros = LoadOptions {
        last_dim: Some(1),
        ..float32()
    };
    let owner = files.load(&["zeros.bin"], &zeros, Some(1)).await.unwrap();
    let (start, on_host) = (owner.data_ptr() as u64, [0u8; 1200]);
    let fill = async |ptr, ordinal, stream| {
        // SAFETY: nothing else uses the memory, and the emulator takes any stream handle.
        plan.fill(unsafe { Destination::device(ptr, 1200, ordinal, stream) }?)
            .await
    };
    for (ptr, ordinal, stream, complaint) in [
        (on_host.as_ptr() as u64, 1, None, "not an address on a GPU"),
        (start, 0, None, "on GPU 1, not on GPU 0"),
        (start, 5, None, "no GPU with ordinal 5"),
        (start + 12, 1, None, "ends after 1196"),
        (start + 2, 1, None, "not aligned"),
        (start, 1, Some(99), "cuEventRecord"),
    ] {
        assert_mentions(
            &fill(ptr, ordinal, stream).await.unwrap_err().to_string(),
            &[complaint],
        );
    }
    assert_eq!((get("launches"), get("event_waits")), (0, 0));

    fill(start + 4, 1, Some(1)).await.unwrap();
    assert!(get("launches") > 0 && get("event_waits") > 0);
    assert_eq!(
        owner.to_vec::<f32>().unwrap(),
        [vec![0.0], floats(0..300), vec![0.0]].concat()
    );
    assert_eq!(get("allocated"), 1208);
    drop(owner);
    assert_eq!(get("allocated"), 0);
}

#[tokio::test]
async fn a_full_or_failing_device_leaves_nothing_allocated() {
    if !is_own_emulator() {
        return;
    }
    let files = Files::new();
    files.put_column("a.parquet", vectors(0..150, 2));
    set("memory", 1199);
    let error = files
        .load(&["a.parquet"], &float32(), Some(0))
        .await
        .unwrap_err();
    assert_mentions(&error.to_string(), &["device memory", "1200"]);

    // With room for the tensor alone, the host decodes.
    set("memory", 1200);
    let tensor = files
        .load(&["a.parquet"], &float32(), Some(0))
        .await
        .unwrap();
    assert_eq!(
        (tensor.to_vec().unwrap(), tensor.stats().host_rows),
        (floats(0..300), 150)
    );
    drop(tensor);

    set("memory", 1 << 30);
    set("launches_left", 3);
    let error = files
        .load(&["a.parquet"], &float32(), Some(0))
        .await
        .unwrap_err();
    assert_mentions(&error.to_string(), &["the GPU failed"]);
    assert_eq!(get("allocated"), 0);
}
