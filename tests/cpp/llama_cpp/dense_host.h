// Plays llama.cpp's part towards a CellCache, and keeps every row in float64 to check it against.
#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>
#include <random>
#include <vector>

#include "cells/cell_cache.h"
#include "formats/dtype.h"
#include "reference.h"

namespace tightkv::test {

/// A query of a batch: the cell that its token goes to, if any, and every cell that it sees.
struct CellQuery {
  llama::Cell own = -1;
  std::vector<llama::Cell> seen;
};

class DenseHost {
 public:
  using Cell = llama::Cell;
  using Part = llama::Part;
  using Halves = std::vector<std::uint16_t>;

  static constexpr int kLayers = 3;
  static constexpr int kGroup = 2;
  static constexpr std::array<llama::LayerShape, kLayers> kShapes{
      {{2, 16, 8}, {1, 8, 8}, {2, 16, 8}}};

  DenseHost(unsigned seed, int streams, Cell cells_per_stream, const llama::PageSettings& settings)
      : random(seed), cache(table(streams, cells_per_stream), settings) {}

  /// In the order in which llama.cpp saves them.
  static std::vector<Part> parts() {
    std::vector<Part> all;
    for (const llama::Side side : {llama::kKeys, llama::kValues}) {
      for (int layer = 0; layer < kLayers; ++layer) all.push_back({layer, side});
    }
    return all;
  }

  static std::size_t width(Part part) {
    return static_cast<std::size_t>(kShapes[part.layer].heads) * kShapes[part.layer].dim(part.side);
  }

  /// Goes through the first `layers` layers, and returns the worst relative error. The queries of
  /// each stream are together, and then each has its own mask.
  double batch(const std::vector<CellQuery>& queries, int layers = kLayers) {
    std::vector<Cell> written;
    for (const CellQuery& query : queries) {
      if (query.own >= 0) written.push_back(query.own);
    }
    cache.overwrite(written);
    for (int layer = 0; layer < kLayers; ++layer) cache.serve(layer, kShapes[layer]);
    cache.plan(masks_of(queries), written);
    double worst = 0;
    for (int layer = 0; layer < layers; ++layer) {
      for (const Cell cell : written) stage_new_token(layer, cell);
      worst = std::max(worst, attend(layer, llama::MaskId::kPlanned, queries));
    }
    return worst;
  }

  double attend(int layer, llama::MaskId mask, const std::vector<CellQuery>& queries) {
    const llama::LayerShape& shape = kShapes[layer];
    const Array q =
        Array::normal(random(), std::ssize(queries), shape.heads * kGroup, shape.key_dim);
    Array out(q.tokens, q.heads, shape.value_dim);
    cache.attend(layer, mask, q.in(), out.out(), {});
    double worst = 0;
    for (int i = 0; i < q.tokens; ++i) {
      const std::vector<float> actual(out.row(i, 0), out.row(i, 0) + out.heads * out.dim);
      worst =
          std::max(worst, relative_error(actual, dense_attention(layer, q, i, queries[i].seen)));
    }
    return worst;
  }

  std::vector<llama::Mask> masks_of(const std::vector<CellQuery>& queries) {
    const Cell columns = cache.cells().cells_per_stream();
    mask_.assign(queries.size() * columns, -INFINITY);
    std::vector<llama::Mask> masks;
    for (std::size_t i = 0; i < queries.size(); ++i) {
      const Cell first = queries[i].seen.front() / columns * columns;
      if (masks.empty() || masks.back().first_cell != first) {
        masks.push_back({reinterpret_cast<const std::byte*>(&mask_[i * columns]), DType::kFloat32,
                         sizeof(float) * columns, 0, columns, first});
      }
      ++masks.back().queries;
      for (const Cell cell : queries[i].seen) mask_[i * columns + cell - first] = 0;
    }
    return masks;
  }

  /// The rows of ascending cells, by part, read range by range.
  std::vector<Halves> save(const std::vector<Cell>& cells) {
    std::vector<Halves> state;
    for (const Part part : parts()) {
      Halves& rows = state.emplace_back(cells.size() * width(part));
      by_ranges(cells, [&](std::size_t i, Cell first, Cell stop) {
        cache.read(part, first, stop, reinterpret_cast<std::byte*>(&rows[i * width(part)]));
      });
    }
    return state;
  }

  void restore(const std::vector<Halves>& state, const std::vector<Cell>& cells) {
    const Halves* rows = state.data();
    for (const Part part : parts()) {
      by_ranges(cells, [&](std::size_t i, Cell first, Cell stop) {
        const std::uint16_t* from = &(*rows)[i * width(part)];
        cache.write(part, first, stop, reinterpret_cast<const std::byte*>(from));
        std::transform(from, from + (stop - first) * width(part), truth(part, first),
                       detail::from_float16);
      });
      ++rows;
    }
  }

  /// How far a saved state is from the truth.
  double error_of(const std::vector<Halves>& state, const std::vector<Cell>& cells) {
    std::vector<double> actual;
    std::vector<double> expected;
    for (const Halves& rows : state) {
      for (const std::uint16_t half : rows) actual.push_back(detail::from_float16(half));
    }
    for (const Part part : parts()) {
      for (const Cell cell : cells)
        expected.insert(expected.end(), truth(part, cell), truth(part, cell + 1));
    }
    return relative_error(actual, expected);
  }

  void copy_stream(int from, int to) {
    const Cell size = cache.cells().cells_per_stream();
    for (const Part part : parts()) {
      cache.copy_stream(part, from, to);
      std::copy(truth(part, from * size), truth(part, (from + 1) * size), truth(part, to * size));
    }
  }

  /// The second layer's rope is interleaved, the first's is partial, and the last has none.
  void shift(const std::vector<std::int32_t>& positions) {
    const std::vector<llama::LayerRope> ropes{{0, {{1, 0.3, 0.01}, false}},
                                              {1, {{0.7, 0.2, 0.05, 0}, true}}};
    const llama::KeyShift shift{ropes, positions};
    for (int layer = 0; layer < kLayers; ++layer) cache.serve(layer, kShapes[layer]);
    ASSERT_TRUE(shift.fits(cache.pools()));
    cache.shift(shift);
    for (const auto& [layer, rope] : ropes) {
      const std::size_t pairs = rope.inv_freq.size();
      for (std::size_t head = 0; head < positions.size() * kShapes[layer].heads; ++head) {
        double* key = truth({layer, llama::kKeys}, 0) + head * kShapes[layer].key_dim;
        for (std::size_t i = 0; i < pairs; ++i) {
          const double angle = positions[head / kShapes[layer].heads] * rope.inv_freq[i];
          double& x = key[rope.interleaved ? 2 * i : i];
          double& y = key[rope.interleaved ? 2 * i + 1 : i + pairs];
          std::tie(x, y) = std::pair(x * std::cos(angle) - y * std::sin(angle),
                                     x * std::sin(angle) + y * std::cos(angle));
        }
      }
    }
  }

  /// As if the system had taken the memory back, for which these tensors are too small.
  void spoil_unstaged_rows() {
    for (Cell cell = 0; cell < cache.cells().size(); ++cell) {
      if (cache.cells().staged(cell)) continue;
      for (const Part part : parts())
        std::memset(cache.cells().row(part, cell), 0xff, 2 * width(part));
    }
  }

 private:
  // Before the cache, which points into them.
  std::array<std::array<Halves, 2>, kLayers> tensors_;
  std::array<std::array<std::vector<double>, 2>, kLayers> truth_;
  std::vector<float> mask_;

 public:
  std::mt19937 random;
  llama::CellCache cache;

 private:
  llama::CellTable table(int streams, Cell cells_per_stream) {
    std::vector<llama::LayerRows> layers(kLayers);
    for (const Part part : parts()) {
      Halves& tensor = tensors_[part.layer][part.side];
      tensor.resize(width(part) * streams * cells_per_stream);
      truth_[part.layer][part.side].resize(tensor.size());
      layers[part.layer][part.side] = {reinterpret_cast<std::byte*>(tensor.data()),
                                       2 * width(part)};
    }
    return {layers, streams, cells_per_stream};
  }

  double* truth(Part part, Cell cell) {
    return truth_[part.layer][part.side].data() + cell * width(part);
  }

  template <class Visit>
  static void by_ranges(const std::vector<Cell>& cells, const Visit& visit) {
    for (std::size_t i = 0, end = 1; i < cells.size(); i = end++) {
      while (end < cells.size() && cells[end] == cells[end - 1] + 1) ++end;
      visit(i, cells[i], cells[end - 1] + 1);
    }
  }

  void stage_new_token(int layer, Cell cell) {
    std::normal_distribution<float> normal;
    for (const Part part : {Part{layer, llama::kKeys}, Part{layer, llama::kValues}}) {
      for (std::size_t i = 0; i < width(part); ++i) {
        const std::uint16_t half = detail::to_float16(normal(random));
        tensors_[layer][part.side][cell * width(part) + i] = half;
        truth(part, cell)[i] = detail::from_float16(half);
      }
    }
  }

  std::vector<double> dense_attention(int layer, const Array& q, int query,
                                      const std::vector<Cell>& seen) {
    const llama::LayerShape& shape = kShapes[layer];
    std::vector<double> out(q.heads * shape.value_dim);
    for (std::int64_t head = 0; head < q.heads; ++head) {
      double* result = &out[head * shape.value_dim];
      double sum = 0;
      for (const Cell cell : seen) {
        const double* key = truth({layer, llama::kKeys}, cell) + head / kGroup * shape.key_dim;
        const double* value =
            truth({layer, llama::kValues}, cell) + head / kGroup * shape.value_dim;
        const double logit = std::inner_product(key, key + shape.key_dim, q.row(query, head), 0.0);
        const double weight = std::exp(logit / std::sqrt(shape.key_dim));
        sum += weight;
        for (int i = 0; i < shape.value_dim; ++i) result[i] += weight * value[i];
      }
      for (int i = 0; i < shape.value_dim; ++i) result[i] /= sum;
    }
    return out;
  }
};

}  // namespace tightkv::test
