// What a store knows of one of ggml's buffers, on whichever device. It wraps the buffer's
// functions, so that nothing changes the buffer unseen. It leaves `free_buffer` alone, by which
// some back ends know their own buffers, so a watch lasts until another buffer has the same
// address.
#pragma once

#include <cstdint>
#include <mutex>
#include <optional>
#include <unordered_map>
#include <vector>

#include "host/host.h"
#include "store/model_files.h"
#include "store/saved_names.h"
#include "store/trails.h"

namespace tightkv::llama {

/// What a tensor of llama.cpp's memory holds, by its name.
enum class Holds : std::uint8_t { kNothing, kKeys, kValues, kState };
Holds what_is_in(const ggml::Tensor& root);

struct BufferWatch {
  /// The buffer's own functions, which tell the watch nothing. Some may be null.
  struct Stock {
    template <const auto& kSlot>
    using Function = std::remove_reference_t<decltype(kSlot(nullptr))>;

    Function<ggml::kMemsetTensor> memset = nullptr;
    Function<ggml::kSetTensor> set = nullptr;
    Function<ggml::kGetTensor> get = nullptr;
    Function<ggml::kSetStrided> set_strided = nullptr;
    Function<ggml::kGetStrided> get_strided = nullptr;
    bool (*copy)(ggml::Buffer*, const ggml::Tensor*, ggml::Tensor*) = nullptr;
    void (*clear)(ggml::Buffer*, std::uint8_t) = nullptr;
  } stock;

  /// Of a buffer of weights, which several contexts may use at once.
  struct Weights {
    std::vector<ModelFile> files;  // That were open as it was made.
    std::optional<detail::Digest> of_files;
    std::unordered_map<const ggml::Tensor*, detail::Digest> digests;
  } weights;
  std::mutex weights_mutex;

  /// Of a cache, which one thread uses at a time.
  struct Cache {
    detail::NamedStore* store = nullptr;  // That was asked for as it was made.
    CellNames names;
    SavedNames saved;
    Trails trails;  // Only in the first of a context's caches.
  } cache;
};

void start_watching(const ggml::Host& host);

/// For a buffer that has just been made, or has just got other functions. It does nothing before
/// `start_watching`.
void watch_new_buffer(ggml::Buffer* buffer) noexcept;

BufferWatch& watch_of(ggml::Buffer* buffer);

/// Takes away the optional functions that would pass a cache's watch by. ggml does without them.
void close_other_ways(ggml::Buffer* buffer);

/// It changes whenever a buffer is made, or weights that have a digest are written.
std::uint64_t buffers_epoch() noexcept;

}  // namespace tightkv::llama
