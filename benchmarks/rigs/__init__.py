"""What the benchmarks and some tests are built from. Nothing here is a command."""
