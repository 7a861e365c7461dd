"""The benchmarks that docs/performance.md reports. tools/benchmark.py runs most of them."""
