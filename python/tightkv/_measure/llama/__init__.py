"""Runs llama.cpp, and measures its own caches beside tightkv's."""
