#include <cstdlib>
#include <new>

#include "c_api/arguments.h"
#include "c_api/guard.h"
#include "c_api/handles.h"
#include "system/files.h"

using namespace tightkv;
using namespace tightkv::detail;

namespace {

std::filesystem::path path_of(const char* path) {
  return detail::system::path_of(&required("path", path));
}

std::string_view salt_of(const char* salt) { return salt != nullptr ? salt : ""; }

PrefixStore& unwrap(tkv_prefix_store* store) { return required("store", store).store; }

const Sequence& unwrap(const tkv_sequence* sequence) {
  return required("sequence", sequence).sequence;
}

/// Calls `make` only once it is known that there is somewhere to put its sequence.
template <class Make>
tkv_status create(tkv_sequence** sequence, const Make& make) {
  return guard([&] {
    tkv_sequence*& result = required("sequence", sequence);
    result = new tkv_sequence{make()};
  });
}

template <class Count>
tkv_status count(std::int64_t* result, const Count& call) {
  return guard([&] {
    const std::int64_t tokens = call();
    if (result != nullptr) *result = tokens;
  });
}

PrefixStoreOptions options_of(const tkv_prefix_store_options& given) {
  PrefixStoreOptions options;
  if (given.directory != nullptr) options.directory = path_of(given.directory);
  if (given.max_bytes < TKV_DEFAULT) {
    refuse("max_bytes is ", given.max_bytes, "; pass 0 or more, or TKV_DEFAULT");
  }
  if (given.max_bytes != TKV_DEFAULT) options.max_bytes = given.max_bytes;
  if (given.timeout != 0) options.timeout = std::chrono::duration<double>(given.timeout);
  if (given.warn != nullptr) {
    options.warn = [warn = given.warn, context = given.warn_context](std::string_view text) {
      warn(context, std::string(text).c_str());
    };
  }
  return options;
}

}  // namespace

tkv_status tkv_sequence_save(const tkv_sequence* sequence, const char* path) {
  return guard([&] { unwrap(sequence).save(path_of(path)); });
}

tkv_status tkv_sequence_to_bytes(const tkv_sequence* sequence, void** bytes, size_t* size) {
  return guard([&] {
    void*& result = required("bytes", bytes);
    size_t& result_size = required("size", size);
    const std::vector<std::byte> snapshot = unwrap(sequence).to_bytes();
    void* copy = std::malloc(snapshot.size());
    if (copy == nullptr) throw std::bad_alloc();
    result = std::memcpy(copy, snapshot.data(), snapshot.size());
    result_size = snapshot.size();
  });
}

void tkv_bytes_free(void* bytes) { std::free(bytes); }

tkv_status tkv_cache_load(const tkv_cache* cache, const char* path, tkv_sequence** sequence) {
  return create(sequence, [&] { return required("cache", cache).cache.load(path_of(path)); });
}

tkv_status tkv_cache_from_bytes(const tkv_cache* cache, const void* bytes, size_t size,
                                tkv_sequence** sequence) {
  return create(sequence, [&] {
    const auto snapshot = span_of("bytes", static_cast<const std::byte*>(bytes), size);
    return required("cache", cache).cache.from_bytes(snapshot);
  });
}

tkv_status tkv_prefix_store_create(const tkv_cache* cache, const tkv_prefix_store_options* options,
                                   tkv_prefix_store** store) {
  return guard([&] {
    tkv_prefix_store*& result = required("store", store);
    result = new tkv_prefix_store{PrefixStore(
        required("cache", cache).cache,
        options != nullptr ? options_of(sized("options", options)) : PrefixStoreOptions{})};
  });
}

void tkv_prefix_store_destroy(tkv_prefix_store* store) { delete store; }

tkv_status tkv_prefix_store_put(tkv_prefix_store* store, const int64_t* tokens, size_t token_count,
                                const char* salt, const tkv_sequence* sequence, int64_t* stored) {
  return count(stored, [&] {
    return unwrap(store).put(span_of("tokens", tokens, token_count), unwrap(sequence),
                             salt_of(salt));
  });
}

tkv_status tkv_prefix_store_get(tkv_prefix_store* store, const int64_t* tokens, size_t token_count,
                                const char* salt, tkv_sequence** sequence) {
  return create(sequence, [&] {
    return unwrap(store).get(span_of("tokens", tokens, token_count), salt_of(salt));
  });
}

tkv_status tkv_prefix_store_put_whole(tkv_prefix_store* store, const int64_t* tokens,
                                      size_t token_count, const char* salt,
                                      const tkv_sequence* sequence, int64_t* stored) {
  return count(stored, [&] {
    return unwrap(store).put_whole(span_of("tokens", tokens, token_count), unwrap(sequence),
                                   salt_of(salt));
  });
}

tkv_status tkv_prefix_store_get_whole(tkv_prefix_store* store, const int64_t* tokens,
                                      size_t token_count, const char* salt,
                                      tkv_sequence** sequence) {
  return create(sequence, [&] {
    return unwrap(store).get_whole(span_of("tokens", tokens, token_count), salt_of(salt));
  });
}

tkv_status tkv_prefix_store_pin(tkv_prefix_store* store, const int64_t* tokens, size_t token_count,
                                const char* salt, int64_t* pinned) {
  return count(pinned, [&] {
    return unwrap(store).pin(span_of("tokens", tokens, token_count), salt_of(salt));
  });
}

tkv_status tkv_prefix_store_unpin(tkv_prefix_store* store, const int64_t* tokens,
                                  size_t token_count, const char* salt) {
  return guard([&] { unwrap(store).unpin(span_of("tokens", tokens, token_count), salt_of(salt)); });
}

tkv_status tkv_prefix_store_clear(tkv_prefix_store* store) {
  return guard([&] { unwrap(store).clear(); });
}

tkv_status tkv_prefix_store_stats(tkv_prefix_store* store, tkv_prefix_stats* stats) {
  return guard([&] {
    const size_t size = sized("stats", stats).size;
    const PrefixStats found = unwrap(store).stats();
    *stats = {size, found.hits, found.misses, found.hit_tokens, found.bytes};
  });
}
