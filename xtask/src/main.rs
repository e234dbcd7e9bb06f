//! `cargo xtask`: the workspace's own tools.
mod codegen;
mod shell;
fn main() -> anyhow::Result<()> {
    codegen::run(false)
}
