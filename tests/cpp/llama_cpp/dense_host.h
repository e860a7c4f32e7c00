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
#include "system/mapping.h"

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
      {{4, 64, 32}, {1, 32, 32}, {3, 32, 64}}};

  DenseHost(unsigned seed, int streams, Cell cells_per_stream, Format format,
            std::int64_t recent = 0)
      : random(seed),
        cache(tensors(streams * cells_per_stream), streams, cells_per_stream,
              {.layers = {{.format = format, .recent = recent}}, .threads = 1}) {}

  /// The second layer's rope is interleaved, the first's is partial, and the last has none.
  static std::vector<llama::LayerShift> ropes(float stretch = 1) {
    return {{0, {{1, 0.3, 0.01}, false}, stretch}, {1, {{0.7, 0.2, 0.05, 0}, true}, stretch}};
  }

  /// As the first graph after a start, or after `expose`, does.
  llama::PagedCells& pages() {
    llama::ModelDescription model;
    for (const llama::LayerShape& shape : kShapes) model.push_back({shape, std::nullopt});
    for (const llama::LayerShift& layer : ropes()) model[layer.layer].rope = layer.rope;
    if (cache.pages() == nullptr) cache.serve(model);
    return *cache.pages();
  }

  [[nodiscard]] std::size_t bytes() { return pages().cache().stats().bytes; }

  /// In the order in which llama.cpp saves them.
  static std::vector<Part> parts() {
    std::vector<Part> all;
    for (const llama::Side side : {llama::kKeys, llama::kValues}) {
      for (int layer = 0; layer < kLayers; ++layer) all.push_back({layer, side});
    }
    return all;
  }

  static std::size_t width(Part part) {
    return static_cast<std::size_t>(kShapes[part.layer].heads) *
           (part.side == llama::kKeys ? kShapes[part.layer].key_dim
                                      : kShapes[part.layer].value_dim);
  }

  /// Goes through the first `layers` layers, and returns the worst relative error. The queries of
  /// each stream are together, and then each has its own mask. The batch stays in hand.
  double batch(const std::vector<CellQuery>& queries, int layers = kLayers) {
    std::vector<llama::NewToken> written;
    for (const CellQuery& query : queries) {
      if (query.own >= 0)
        written.push_back(
            {query.own, {query.own % 7, static_cast<std::int32_t>(query.seen.size()) - 1}});
    }
    const llama::MaskId mask = pages().begin_batch(written).add_mask(masks_of(queries));
    double worst = 0;
    for (int layer = 0; layer < layers; ++layer) {
      stage(layer, written);
      worst = std::max(worst, attend(layer, mask, queries));
    }
    return worst;
  }

  /// A batch that writes and does not attend.
  void write(const std::vector<Cell>& cells) {
    std::vector<llama::NewToken> written;
    written.reserve(cells.size());
    for (const Cell cell : cells) written.push_back({cell, {}});
    pages().begin_batch(written);
    for (int layer = 0; layer < kLayers; ++layer) stage(layer, written);
    pages().end_piece();
  }

  /// Where the truth is not finite, so must the result be.
  double attend(int layer, llama::MaskId mask, const std::vector<CellQuery>& queries) {
    const llama::LayerShape& shape = kShapes[layer];
    const Array q =
        Array::normal(random(), std::ssize(queries), shape.heads * kGroup, shape.key_dim);
    Array out(q.tokens, q.heads, shape.value_dim);
    pages().batch()->attend(layer, mask, q.in(), out.out(), {});
    double worst = 0;
    for (int i = 0; i < q.tokens; ++i) {
      const std::vector<float> actual(out.row(i, 0), out.row(i, 0) + out.heads * out.dim);
      const bool spoilt =
          std::count(queries[i].seen.begin(), queries[i].seen.end(), overflowing) != 0;
      const double error =
          spoilt ? (std::isnan(actual.back()) ? 0 : 1)
                 : relative_error(actual, dense_attention(layer, q, i, queries[i].seen));
      worst = std::isnan(error) ? INFINITY : std::max(worst, error);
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
        const std::span<std::uint16_t> range(&rows[i * width(part)], (stop - first) * width(part));
        EXPECT_TRUE(cache.read(part, 2 * first * width(part), std::as_writable_bytes(range),
                               llama::Reading::kToSave));
      });
    }
    return state;
  }

  void restore(const std::vector<Halves>& state, const std::vector<Cell>& cells) {
    const Halves* rows = state.data();
    for (const Part part : parts()) {
      by_ranges(cells, [&](std::size_t i, Cell first, Cell stop) {
        const std::uint16_t* from = &(*rows)[i * width(part)];
        cache.write(part, 2 * first * width(part),
                    std::as_bytes(std::span(from, (stop - first) * width(part))));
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

  void shift(const std::vector<std::int32_t>& positions, float stretch = 1) {
    pages();
    cache.prepare_shift(ropes(stretch), positions).value().commit();
    cache.note_shift(positions, 0);
    for (const auto& [layer, rope, factor] : ropes(stretch)) {
      const std::size_t pairs = rope.inv_freq.size();
      for (std::size_t head = 0; head < positions.size() * kShapes[layer].heads; ++head) {
        double* key = truth({layer, llama::kKeys}, 0) + head * kShapes[layer].key_dim;
        for (std::size_t i = 0; i < pairs; ++i) {
          const double angle = positions[head / kShapes[layer].heads] * rope.inv_freq[i];
          double& x = key[rope.interleaved ? 2 * i : i];
          double& y = key[rope.interleaved ? 2 * i + 1 : i + pairs];
          std::tie(x, y) = std::pair(factor * (x * std::cos(angle) - y * std::sin(angle)),
                                     factor * (x * std::sin(angle) + y * std::cos(angle)));
        }
      }
    }
  }

 private:
  // Before the cache, which points into it.
  detail::system::Mapping memory_;
  std::array<std::array<std::vector<double>, 2>, kLayers> truth_;
  std::vector<float> mask_;

 public:
  std::mt19937 random;
  llama::CellCache cache;
  Cell overflowing = -1;  // A key that is written to this cell is too large for float16.

 private:
  std::vector<llama::LayerRows> tensors(Cell cells) {
    std::size_t bytes = 0;
    for (const Part part : parts()) bytes += 2 * width(part) * cells;
    memory_ = {bytes, false};
    std::vector<llama::LayerRows> layers(kLayers);
    std::byte* next = memory_.data();
    for (const Part part : parts()) {
      truth_[part.layer][part.side].resize(width(part) * cells);
      next = (layers[part.layer][part.side] = {next, 2 * width(part)}).of(cells);
    }
    return layers;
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

  void stage(int layer, const std::vector<llama::NewToken>& tokens) {
    for (const Part part : {Part{layer, llama::kKeys}, Part{layer, llama::kValues}}) {
      if (tokens.empty()) return;
      Array rows =
          Array::normal(random(), std::ssize(tokens), 1, static_cast<std::int64_t>(width(part)));
      for (int i = 0; i < rows.tokens; ++i) {
        std::transform(rows.row(i, 0), rows.row(i, 0) + rows.dim, truth(part, tokens[i].cell),
                       [](float x) { return detail::from_float16(detail::to_float16(x)); });
        if (tokens[i].cell == overflowing && part == Part{}) *rows.row(i, 0) = 1e5;
      }
      pages().stage(part, rows.in());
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
