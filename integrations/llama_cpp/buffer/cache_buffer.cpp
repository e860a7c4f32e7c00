#include "buffer/cache_buffer.h"

#include <charconv>
#include <cstring>
#include <utility>

#include "common/errors.h"
#include "formats/format.h"
#include "plugin/messages.h"
#include "plugin/settings.h"

namespace tightkv::llama {
namespace {

/// With the model's number for the layer.
std::optional<Part> part_named(std::string_view name) {
  constexpr std::string_view kOfKeys = "cache_k_l";
  if (!name.starts_with(kOfKeys) && !name.starts_with("cache_v_l")) return std::nullopt;
  Part part{0, name.starts_with(kOfKeys) ? kKeys : kValues};
  const auto [end, error] = std::from_chars(name.begin() + kOfKeys.size(), name.end(), part.layer);
  if (error != std::errc{} || end != name.end()) return std::nullopt;
  return part;
}

/// "int8", or "int8, with values in int4".
std::string describe(const LayerOptions& settings) {
  const std::string_view keys = detail::info_of(settings.format).name;
  if (settings.value_format.value_or(settings.format) == settings.format) return std::string(keys);
  return detail::message(keys, ", with values in ",
                         detail::info_of(settings.value_format.value_or(settings.format)).name);
}

/// Empty without one.
std::string describe_working_set(const CacheOptions& asked, const CacheOptions& served) {
  if (served.working_set.value_or(1) == 1) return {};
  return detail::message(", with a working set of ", served.working_set.value_or(1),
                         asked.page_folder.empty() ? ""
                         : served.page_folder.empty()
                             ? " (the store cannot be written to, so the rest stays in memory)"
                             : " and the rest on disk");
}

bool is_below_eight_bits(const LayerOptions& settings) {
  return std::max(settings.format, settings.value_format.value_or(settings.format)) > Format::kInt8;
}

}  // namespace

CacheBuffer::CacheBuffer(const ggml::Host& host) : host_(host), type_{.owner = this} {
  std::memcpy(type_.words.data(), host.backend_cpu_buffer_type(),
              sizeof(void*) * (host.layout.is_host.word + 3));
  ggml::kBufferTypeName(type()) = name_of;
  host.layout.is_host(type()) = [](ggml::BufferType* own) { return of(own)->stock_.load(); };
  try {
    asked_ = llama::settings();
  } catch (const std::invalid_argument& refusal) {
    refusal_ = refusal.what();
    stock_ = true;
  }
  asked_.cache.parallel_for = team.parallel_for();
}

/// Ollama takes a buffer for a GPU's unless its name starts with "CPU".
const char* CacheBuffer::name_of(ggml::BufferType* type) {
  return of(type)->stock_ ? "CPU" : "CPU_tightkv";
}

CacheBuffer* CacheBuffer::of(ggml::BufferType* type) {
  return ggml::kBufferTypeName(type) == name_of ? reinterpret_cast<Type*>(type)->owner : nullptr;
}

bool CacheBuffer::recognizes(const ggml::Tensor& tensor) {
  return tensor.view_src == nullptr && part_named(tensor.name.data());
}

void CacheBuffer::allocate(std::size_t bytes) {
  memory_ = {bytes, false};
  // Otherwise one row could take 2 MiB.
  detail::system::prefer_huge_pages(memory_.data(), memory_.size(), false);
}

void CacheBuffer::refuse(const Unservable& refusal) {
  if (refusal_.empty()) refusal_ = refusal.what();
  stock_ = true;
}

void CacheBuffer::adopt(ggml::Tensor& tensor) {
  const std::optional<Part> part = part_named(tensor.name.data());
  if (!part) return;
  tensor.extra = &(members_[part->layer][part->side] = {this, &tensor, *part});
  try {
    types_[part->side] = cache_type(host_, tensor.type);
  } catch (const Unservable& refusal) {
    refuse(refusal);
  }
}

CellCache* CacheBuffer::cache() {
  if (!left_ && !cache_) start();
  return cache_if_started();
}

Rows CacheBuffer::rows_of(const ggml::Tensor& tensor, Side side) const {
  Rows rows{static_cast<std::byte*>(tensor.data), tensor.nb[1], types_[side].blocks,
            types_[side].blocks};
  const LayerOptions& layer = settings_.layers.front();
  const Format format = side == kKeys ? layer.format : layer.value_format.value_or(layer.format);
  // A group's marks are in both of its sides, so float16 beside a quantized side has none either.
  if (!rows.blocks && types_[1 - side].blocks && format != Format::kExact)
    rows.grid = cache_type(host_, ggml::kQ8_0).blocks;
  if (rows.grid && format > Format::kInt8) rows.grid = rows.grid->kept_whole();
  return rows;
}

void CacheBuffer::start() {
  if (members_.empty()) throw std::bad_alloc();  // Only that stops a tensor from being adopted.
  const bool latent = is_latent();
  settings_ = asked_.cache_within(types_[kKeys].limit, types_[latent ? kKeys : kValues].limit);
  if (LayerOptions& layer = settings_.layers.front(); latent)
    layer.value_format = layer.format =
        detail::finer(layer.format, layer.value_format.value_or(layer.format));
  std::vector<LayerRows> layers;
  const ggml::Tensor* first = members_.begin()->second[kKeys].tensor;
  for (auto& [number, sides] : members_) {
    LayerRows& rows = layers.emplace_back();
    for (const Side side : {kKeys, kValues}) {
      const ggml::Tensor* tensor = sides[side].tensor;
      const ggml::Tensor* like = members_.begin()->second[side].tensor;
      sides[side].part = {static_cast<int>(layers.size()) - 1, side};
      if (side == kValues && latent && tensor == nullptr) continue;
      if (first == nullptr || tensor == nullptr || like == nullptr || tensor->type != like->type ||
          tensor->ne[1] != first->ne[1] || tensor->ne[2] != first->ne[2] || tensor->ne[3] != 1) {
        refuse(Unservable("they differ in kind or in length"));
        continue;
      }
      rows[side] = rows_of(*tensor, side);
    }
  }
  if (!refusal_.empty()) return leave(refusal_);
  cache_.emplace(std::move(layers), static_cast<int>(first->ne[2]), static_cast<Cell>(first->ne[1]),
                 settings_);
}

/// A line for each cause. The layers that have none of their own get `why_the_rest`, if any.
void CacheBuffer::announce_leaving(std::string_view why_the_rest) const {
  std::map<std::string_view, std::vector<int>> by_cause;
  for (const auto& [number, sides] : members_) {
    const std::string_view own = batches.refusal_of(sides[kKeys].part.layer);
    if (!own.empty() && token_bytes_ != 0) continue;  // That was said with the others' line.
    by_cause[own.empty() ? why_the_rest : own].push_back(number);
  }
  by_cause.erase("");
  by_cause.erase(indexer_refusal().what());
  for (const auto& [why, numbers] : by_cause)
    report({"leaving ", describe_layers(numbers), " to llama.cpp's own cache, because ", why});
}

void CacheBuffer::leave(std::string_view why) {
  if (cache_) cache_->expose();
  cache_.reset();
  stock_ = left_ = true;
  status_.serve({}, {});
  detail::system::prefer_huge_pages(memory_.data(), memory_.size(), true);
  announce_leaving(why);
}

void CacheBuffer::clear(std::byte value) noexcept {
  if (cache_) {
    cache_->clear();
    return announce();
  }
  if (value == std::byte{}) return detail::system::zero(memory_.data(), memory_.size());
  std::fill_n(memory_.data(), memory_.size(), value);
}

void CacheBuffer::announce_layers(const CellCache& cache) {
  std::vector<int> numbers;
  std::size_t token_bytes = 0;
  for (const auto& [number, sides] : members_) {
    if (!cache.serves(sides[kKeys].part.layer)) continue;
    numbers.push_back(number);
    for (const Side side : {kKeys, kValues}) {
      const Part part{cache.paged_layer(sides[kKeys].part.layer), side};
      token_bytes += sizeof(std::uint16_t) * row_size(cache.pages()->cache(), part);
    }
  }
  announce_leaving("");
  report({"serving ", describe_layers(numbers), " of llama.cpp's cache in ",
          describe(settings_.layers.front()),
          describe_working_set(settings_, cache.pages()->cache().options())});
  status_.serve(std::move(numbers), settings_.layers.front());
  token_bytes_ = token_bytes;
}

void CacheBuffer::announce() noexcept try {
  if (!cache_ || cache_->pages() == nullptr || cache_->pages()->batch() != nullptr) return;
  if (token_bytes_ == 0) announce_layers(*cache_);
  const Restored& restored = cache_->restored();
  if (restored.unlabelled != 0 && is_below_eight_bits(settings_.layers.front()) &&
      !std::exchange(told_of_unlabelled_, true)) {
    report(
        {"a restored state has tokens that may have been rounded before, so they keep at least 8 "
         "bits"});
  }
  if (!cache_->cells().all_finite() && !std::exchange(told_of_overflow_, true)) {
    report(
        {"a key or value is not finite in float16, so its sequence gets NaN, as it would from "
         "llama.cpp; use another model file"});
  }
  const std::int64_t tokens = cache_->cells().tokens();
  status_.update({tokens, static_cast<std::int64_t>(cache_->bytes()),
                  tokens * static_cast<std::int64_t>(token_bytes_), restored.tokens});
} catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
  // The next call says it.
}

}  // namespace tightkv::llama
