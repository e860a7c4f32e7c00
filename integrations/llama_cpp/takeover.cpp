#include "takeover.h"

#include <charconv>
#include <utility>

#include "common/errors.h"
#include "report.h"
#include "settings.h"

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

}  // namespace

Takeover::Takeover(const ggml::Host& host, ggml::Buffer* buffer) : host_(host), buffer_(buffer) {
  try {
    settings_ = settings_from_environment();
  } catch (const Unservable& refusal) {
    refusal_ = refusal.what();
  }
  settings_.parallel_for = team.parallel_for();
}

bool Takeover::recognizes(const ggml::Tensor& tensor) {
  return tensor.view_src == nullptr && part_named(tensor.name.data());
}

void Takeover::adopt(ggml::Tensor& tensor) {
  if (const std::optional<Part> part = part_named(tensor.name.data())) {
    tensor.extra = &(members_[part->layer][part->side] = {this, &tensor, *part});
  }
}

CellCache* Takeover::cache() {
  if (!left_ && !cache_) start();
  return cache_ ? &*cache_ : nullptr;
}

void Takeover::start() {
  if (!refusal_.empty()) return leave(refusal_);
  try {
    cache_.emplace(table(), settings_);
  } catch (const Unservable& refusal) {
    leave(refusal.what());
  }
}

CellTable Takeover::table() {
  std::vector<LayerRows> layers;
  const ggml::Tensor* first = nullptr;
  for (auto& [number, sides] : members_) {
    LayerRows& rows = layers.emplace_back();
    for (Member& member : sides) {
      const ggml::Tensor* tensor = member.tensor;
      if (tensor == nullptr) {
        throw Unservable("they use latent attention, which stores no values",
                         "use a model with ordinary attention");
      }
      if (tensor->type != ggml::kFloat16) {
        throw Unservable(detail::message("its type is ", host_.type_name(tensor->type)),
                         "leave out -ctk and -ctv, and choose a format with TIGHTKV_FORMAT");
      }
      first = first != nullptr ? first : tensor;
      if (tensor->ne[1] != first->ne[1] || tensor->ne[2] != first->ne[2] || tensor->ne[3] != 1) {
        throw Unservable("they differ in length");
      }
      member.part.layer = static_cast<int>(layers.size()) - 1;
      rows[member.part.side] = {static_cast<std::byte*>(tensor->data), tensor->nb[1]};
    }
  }
  if (first == nullptr) throw std::bad_alloc();  // Only that stops a tensor from being adopted.
  return {std::move(layers), static_cast<int>(first->ne[2]), static_cast<Cell>(first->ne[1])};
}

void Takeover::leave(std::string_view why) {
  std::vector<int> numbers;
  for (const auto& [number, sides] : members_) numbers.push_back(number);
  const std::string layers = describe_layers(numbers);
  if (cache_) cache_->stage_everything();
  cache_.reset();
  left_ = true;
  host_.layout.buffer_type(buffer_) = host_.backend_cpu_buffer_type();
  report({"leaving ", layers, " to llama.cpp's own cache, because ", why});
}

void Takeover::forget_everything() noexcept {
  if (cache_) cache_->forget(0, cache_->cells().size());
}

void Takeover::announce() {
  if (!cache_ || cache_->settled_batches() == 0 ||
      cache_->pools().layers().size() == layers_announced_)
    return;
  std::vector<int> numbers;
  for (const auto& [number, sides] : members_) {
    if (cache_->pools().serves(sides[kKeys].part.layer)) numbers.push_back(number);
  }
  report({"serving ", describe_layers(numbers), " of llama.cpp's cache in ", describe(settings_)});
  layers_announced_ = numbers.size();
}

}  // namespace tightkv::llama
