// What a sequence must hold, in plain vectors, and the check that a real one agrees.
#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

#include "reference.h"

namespace tightkv::test {

struct ModelToken {
  std::int64_t position;
  std::vector<float> key, value;
  bool aged = false;      // Has been older than `recent`, so it may be compressed.
  bool outlived = false;  // Has been so far behind the window that it may be freed.
};

using ModelLane = std::vector<ModelToken>;

struct ModelLayer {
  explicit ModelLayer(const LayerOptions& resolved)
      : options(&resolved), lanes(resolved.kv_heads) {}

  void append(const Step& step) {
    for (int head = 0; head < options->kv_heads; ++head) {
      for (int t = 0; t < step.k.tokens; ++t) {
        const float* key = step.k.row(t, head);
        const float* value = step.v.row(t, head);
        lanes[head].push_back({length + t, {key, key + step.k.dim}, {value, value + step.v.dim}});
      }
    }
    length += step.k.tokens;
    greatest_length = std::max(greatest_length, length);
    for (ModelLane& lane : lanes) {
      for (ModelToken& token : lane) {
        token.aged = token.aged || !always_stays(token);
        token.outlived = token.outlived || (options->window && !is_sink(token) &&
                                            length - token.position > *options->window + 64);
      }
    }
  }

  void truncate(std::int64_t new_length) {
    length = std::min(length, new_length);
    for (ModelLane& lane : lanes) {
      std::erase_if(lane, [&](const ModelToken& token) { return token.position >= length; });
    }
  }

  void remove(std::int64_t start, std::int64_t stop, bool close_gap) {
    stop = std::min(stop, length);
    if (start >= stop) return;
    for (ModelLane& lane : lanes) {
      std::erase_if(lane, [&](const ModelToken& token) {
        return token.position >= start && token.position < stop;
      });
    }
    if (!close_gap) return;
    turn(stop, length, start - stop);
    for (ModelLane& lane : lanes) {
      for (ModelToken& token : lane) token.position -= token.position >= stop ? stop - start : 0;
    }
    length -= stop - start;
    greatest_length -= stop - start;
  }

  void turn(std::int64_t start, std::int64_t stop, std::int64_t by) {
    moved = true;
    for (ModelLane& lane : lanes) {
      for (ModelToken& token : lane) {
        if (token.position >= start && token.position < stop)
          turn_row(*options->rope, by, token.key.data());
      }
    }
  }

  /// `positions` ascend.
  void retain(int head, const std::vector<std::int64_t>& positions) {
    std::erase_if(lanes[head], [&](const ModelToken& token) {
      return !std::binary_search(positions.begin(), positions.end(), token.position);
    });
  }

  [[nodiscard]] bool is_sink(const ModelToken& token) const {
    return token.position < options->sinks;
  }

  [[nodiscard]] bool always_stays(const ModelToken& token) const {
    return is_sink(token) || token.position >= length - options->recent;
  }

  [[nodiscard]] bool is_visible(const ModelToken& token) const {
    return !options->window || is_sink(token) || length - token.position <= options->window;
  }

  const LayerOptions* options;
  std::vector<ModelLane> lanes;
  std::int64_t length = 0;
  std::int64_t greatest_length = 0;
  bool moved = false;  // Keys may have been turned, and the window may reach what it has freed.
};

using Model = std::vector<ModelLayer>;

/// The inputs are exact in every dtype. Eviction may round a token twice, and a single token may be
/// unlucky; any other token's row would be off by about 1.4. A turned key is rounded to its dtype.
inline bool agrees(const ModelToken& token, std::span<const float> given, const float* stored,
                   Format format, bool turned) {
  if (std::equal(given.begin(), given.end(), stored)) return true;
  const double error = relative_error(std::span(stored, given.size()), given);
  if (turned && error < 0.004) return true;
  const double usual = kFormatCases.at(static_cast<std::size_t>(format)).usual_error;
  return token.aged && format != Format::kExact && error < std::min(4 * usual, 1.3);
}

inline void check_layer(const Sequence& sequence, int index, const ModelLayer& layer) {
  ASSERT_EQ(sequence.length(index), layer.length);
  const Format key_format = layer.options->format;
  const Format value_format = layer.options->value_format.value_or(key_format);
  for (int head = 0; head < std::ssize(layer.lanes); ++head) {
    const Tokens real = sequence.read(index, head);
    std::size_t i = 0;
    for (const ModelToken& token : layer.lanes[head]) {
      if (!layer.is_visible(token)) continue;
      const bool held = i < real.positions.size() && real.positions[i] == token.position;
      if (!held && layer.moved && token.outlived) continue;
      ASSERT_TRUE(
          held &&
          agrees(token, token.key, &real.keys[i * token.key.size()], key_format, layer.moved) &&
          agrees(token, token.value, &real.values[i * token.value.size()], value_format, false))
          << "layer " << index << ", head " << head << ", position " << token.position;
      ++i;
    }
    ASSERT_EQ(real.positions.size(), i) << "layer " << index << ", head " << head;
  }
}

}  // namespace tightkv::test
