fn main() -> std::process::ExitCode {
    pdproxy::main()
}
