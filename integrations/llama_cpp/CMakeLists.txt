# The plugin for llama.cpp.
