"""All measuring: `tightkv bench`, `tightkv eval`, the demos and the scripts in benchmarks/.

They share the timer in `timing` and the table in `output`. This is not a public interface.
"""
