#include "storage/prefix/held_bytes.h"

namespace tightkv::detail {
namespace {

std::size_t bytes_of_block(std::byte* data) {
  constexpr std::size_t kMapEntryBytes = 48;  // A node and a bucket.
  return sizeof(Block) + Pool::size_of(data) + kMapEntryBytes;
}

std::size_t bytes_of_tables(const Contents& contents) {
  std::size_t bytes = contents.protected_positions.size() * sizeof(std::int64_t);
  for (const Layer& layer : contents.layers) {
    bytes += sizeof(Layer);
    for (const Lane& lane : layer.lanes) bytes += sizeof(Lane) + lane.pages.size() * sizeof(Page);
  }
  return bytes;
}

}  // namespace

void HeldBytes::add(const Contents& contents) {
  try {
    for_each_block(contents.layers, [&](std::byte* data) { users_.try_emplace(data, 0); });
  } catch (...) {
    for_each_block(contents.layers, [&](std::byte* data) {
      const auto found = users_.find(data);
      if (found != users_.end() && found->second == 0) users_.erase(found);
    });
    throw;
  }
  for_each_block(contents.layers, [&](std::byte* data) {
    if (users_.find(data)->second++ == 0) total_ += bytes_of_block(data);
  });
  total_ += bytes_of_tables(contents);
}

void HeldBytes::remove(const Contents& contents) noexcept {
  for_each_block(contents.layers, [&](std::byte* data) {
    const auto found = users_.find(data);
    if (--found->second != 0) return;
    users_.erase(found);
    total_ -= bytes_of_block(data);
  });
  total_ -= bytes_of_tables(contents);
}

}  // namespace tightkv::detail
