mod ebpf;
mod shell;
fn main() -> anyhow::Result<()> {
    ebpf::build(false)?;
    ebpf::clippy()
}
