// llama.cpp's cache is a table of cells. A cell holds one token: a row of keys and a row of values
// in every layer. A stream is an equal share of the cells, which a mask never reaches beyond.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>

namespace tightkv::llama {

using Cell = std::int32_t;

/// Tells apart the tokens that a cell holds over time. Later tokens have higher stamps.
using Stamp = std::uint64_t;
inline constexpr Stamp kEmpty = 0;

enum Side : std::uint8_t { kKeys, kValues };

/// One side of one layer.
struct Part {
  int layer = 0;
  Side side = kKeys;

  bool operator==(const Part&) const = default;
};

/// What a graph says of a token. Either is -1 if it does not, as for the id of an image's token.
struct Token {
  std::int32_t id = -1;
  std::int32_t position = -1;

  bool operator==(const Token&) const = default;
};

/// The cache is used in a way that tightkv cannot serve, so llama.cpp must go on with its own.
class Unservable : public std::runtime_error {
 public:
  explicit Unservable(const std::string& cause,
                      const std::string& remedy = "use another model, or a newer tightkv")
      : std::runtime_error(cause + "; " + remedy) {}
};

}  // namespace tightkv::llama
