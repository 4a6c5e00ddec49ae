"""The parts of the benchmark harness; `benches/run.py` is its command."""
