//! Runs the check on the proxy, and on small crates that show what counts as a cycle.

use super::{cycles, parse, resolve};

fn cycles_in(read: &dyn Fn(&str) -> Option<String>) -> Vec<String> {
    Vec::from_iter(cycles::find(&resolve::dependencies(&parse::modules(read))))
}

fn cycles_among(files: &[(&str, &str)]) -> Vec<String> {
    cycles_in(&|name| {
        let (_, text) = files.iter().find(|(file, _)| *file == name)?;
        Some((*text).to_owned())
    })
}

/// The cycles when `a.rs` has this code, and `b.rs` uses `a.rs`.
fn cycles_with(code: &str) -> Vec<String> {
    let b = "use crate::a::A; pub struct B(A); pub fn b() {} declare!(FromMacro);
             impl A { pub fn method_in_b(&self) {} }";
    cycles_among(&[
        ("lib.rs", "mod a; mod b; pub use b::{B as Renamed, b};"),
        ("a.rs", &format!("pub struct A; {code}")),
        ("b.rs", b),
    ])
}

#[test]
fn the_proxy_has_no_import_cycle() {
    let source = crate::shell::root().join("proxy/src");
    let cycles = cycles_in(&|file| std::fs::read_to_string(source.join(file)).ok());
    assert!(
        cycles.is_empty(),
        "import cycles (a step can also be a call of a method from another file's `impl`):\n{}",
        cycles.join("\n")
    );
}

#[test]
fn a_cycle_is_found_however_the_item_is_named() {
    for code in [
        "use crate::b::B;",
        "use super::{b::{B as _}};",
        "use crate::Renamed;",
        "use crate::b::FromMacro;",
        "use crate::b::*; fn f(_: B) {}",
        "use crate::b::{self as other}; fn f(_: Vec<other::B>) {}",
        "pub use crate::b::B; fn f(_: self::B) {}",
        "fn f() { crate::b() }",
        "fn f() { use crate::b::B; }",
        "fn f() { println!(\"{}\", (1, super::b::B::new())) }",
        "#[arg(value_parser = crate::b::b)] struct Flags;",
        "mod inner { use super::super::b::B; }",
        "#[cfg(not(test))] use crate::b::B;",
        "fn f(a: A) { a.method_in_b() }",
        "fn f(a: A) { assert!(a.method_in_b()) }",
        "fn f() { let _ = A::method_in_b; }",
    ] {
        assert_eq!(cycles_with(code), ["a.rs -> b.rs -> a.rs"], "{code}");
    }
}

#[test]
fn re_exports_tests_and_names_from_elsewhere_make_no_cycle() {
    for code in [
        "",
        "pub use crate::b::B;",
        "use other_crate::b::B;",
        "fn f(b: u8) -> u8 { b }",
        "#[cfg(test)] use crate::b::B;",
        "#[cfg(test)] mod tests { use crate::b::B; }",
        "#[cfg(test)] mod in_a_file_that_is_not_read;",
        "impl A { #[cfg(test)] fn f(_: crate::b::B) {} }",
    ] {
        assert_eq!(cycles_with(code), [""; 0], "{code}");
    }
}

#[test]
fn each_cycle_is_listed_once_with_all_of_its_files() {
    let cycles = cycles_among(&[
        ("lib.rs", "mod a; mod b; mod c; mod folder;"),
        ("a.rs", "pub struct A(crate::b::B);"),
        ("b.rs", "pub struct B(crate::c::C);"),
        ("c.rs", "pub struct C(crate::a::A);"),
        ("folder/mod.rs", "mod child; struct Parent(child::Child);"),
        ("folder/child.rs", "pub struct Child(super::Parent);"),
    ]);
    assert_eq!(
        cycles,
        [
            "a.rs -> b.rs -> c.rs -> a.rs",
            "folder/child.rs -> folder/mod.rs -> folder/child.rs"
        ]
    );
}

#[test]
fn two_impl_blocks_that_call_each_other_are_a_cycle() {
    let cycles = cycles_among(&[
        ("lib.rs", "mod a; mod b; pub struct T;"),
        ("a.rs", "impl crate::T { fn a(&self) { self.b() } }"),
        ("b.rs", "impl crate::T { fn b(&self) { self.a() } }"),
    ]);
    assert_eq!(cycles, ["a.rs -> b.rs -> a.rs"]);
}
