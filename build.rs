//! Turns the headers in `kernels/abi` into Rust, so that what both sides share is defined once.
//!
//! The headers keep to one declaration a line: constants, and structs of integers, pointers and
//! earlier structs, without padding. A struct `FooArgs` holds the arguments of the kernel `foo`.

use std::fmt::Write;
use std::path::Path;
use std::{env, fs, io};

fn main() -> io::Result<()> {
    println!("cargo::rerun-if-changed=kernels/abi");
    let mut headers: Vec<_> = fs::read_dir("kernels/abi")?
        .map(|entry| entry.map(|entry| entry.path()))
        .collect::<io::Result<_>>()?;
    headers.sort();
    let mut rust = String::new();
    for header in headers {
        translate(&fs::read_to_string(header)?, &mut rust).map_err(io::Error::other)?;
    }
    let out_dir = env::var_os("OUT_DIR").expect("cargo sets OUT_DIR");
    fs::write(Path::new(&out_dir).join("abi.rs"), rust)
}

fn translate(header: &str, rust: &mut String) -> std::fmt::Result {
    let mut current = "";
    let mut threads = None;
    for line in header.lines() {
        let code = line.split("//").next().unwrap_or_default().trim();
        let words: Vec<_> = code.trim_end_matches(';').split_whitespace().collect();
        match words[..] {
            [] | ["#pragma" | "#include", ..] => {}
            ["constexpr", ty, name, "=", ref value @ ..] => {
                writeln!(rust, "pub const {name}: {ty} = {};", value.join(" "))?;
            }
            ["static", "constexpr", "u32", "THREADS", "=", value] => threads = Some(value),
            ["struct", name, "{"] => {
                current = name;
                rust.push_str(
                    "#[repr(C)]\n#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]\n",
                );
                writeln!(rust, "pub struct {name} {{")?;
            }
            ["}"] => {
                rust.push_str("}\n");
                if let Some(threads) = threads.take() {
                    let name = snake_case(current.trim_end_matches("Args"));
                    writeln!(rust, "impl Kernel for {current} {{")?;
                    writeln!(rust, "const NAME: &str = {name:?};")?;
                    writeln!(rust, "const THREADS: u32 = {threads};\n}}")?;
                }
            }
            [.., ty, name] if ty.ends_with('*') => writeln!(rust, "pub {name}: u64,")?,
            [ty, name] => writeln!(rust, "pub {name}: {ty},")?,
            _ => panic!("kernels/abi: cannot translate `{line}`"),
        }
    }
    Ok(())
}

fn snake_case(name: &str) -> String {
    let mut snake = String::new();
    for letter in name.chars() {
        if letter.is_ascii_uppercase() && !snake.is_empty() {
            snake.push('_');
        }
        snake.push(letter.to_ascii_lowercase());
    }
    snake
}
