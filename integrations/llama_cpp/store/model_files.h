// Weights are known by the files that they were loaded from, whose digests a store remembers.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "storage/prefix/named/store.h"
#include "system/files.h"

namespace tightkv::llama {

struct ModelFile {
  detail::system::Path path;
  detail::system::FileVersion version;
};

/// The GGUF files that the process has open, if they are the parts of one model. llama.cpp has them
/// open while it makes the buffers for their weights.
std::vector<ModelFile> open_model_files();

/// Of every byte of them. Nothing if one has changed since it was opened.
std::optional<detail::Digest> digest_of_files(std::span<const ModelFile> files,
                                              detail::NamedStore& store);

/// Whether one has been written to in place, which changes any weights that are mapped from it.
bool any_was_overwritten(std::span<const ModelFile> files);

}  // namespace tightkv::llama
