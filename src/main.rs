fn main() -> std::process::ExitCode {
    shardwright::cli::main()
}
