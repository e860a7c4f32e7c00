"""Drives llama.cpp with and without the plugin, for the demo and the benchmark. Not public."""
