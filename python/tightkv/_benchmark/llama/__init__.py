"""The suites that run inside llama.cpp: its own caches beside tightkv's."""
