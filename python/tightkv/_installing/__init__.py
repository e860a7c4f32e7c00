"""Puts the plugin and its settings among a host's libraries, where ggml finds it by itself."""
