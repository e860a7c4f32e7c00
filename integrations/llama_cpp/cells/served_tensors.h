#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <vector>

#include "cells/cell_table.h"
#include "cells/row_form.h"
#include "common/executor.h"
#include "system/mapping.h"

namespace tightkv::llama {

class PagedCells;

/// Why rows are read.
enum class Reading : std::uint8_t {
  kToSave,     // They carry any marks, and a token that is missing or not finite is NaN.
  kToCompute,  // They are plain, and an empty cell is zeros.
};

/// The tensors that pages stand in for, as llama.cpp reads and writes them: in bytes of any type
/// and order. A Part names a tensor by its layer among those served. All its memory is reserved at
/// once.
class ServedTensors {
 public:
  /// Both lists have only the layers that are served. Throws Unservable.
  ServedTensors(std::vector<LayerRows> tensors, ModelDescription layers, const CellTable& cells,
                const CacheOptions& settings);

  [[nodiscard]] const std::vector<LayerRows>& tensors() const { return tensors_; }
  [[nodiscard]] const LayerDescription& layer(int number) const { return layers_[number]; }

  /// Whether saved rows have bits to spare. Otherwise restored tokens have remainders.
  [[nodiscard]] bool carry_marks() const { return remainder_bytes_ == 0; }
  [[nodiscard]] std::size_t remainder_bytes() const { return remainder_bytes_ * cells_.restored(); }

  /// Whether the rows of a part of the pages are those of a tensor, just as they are.
  [[nodiscard]] bool is_plain(Part part) const;

  /// Writes the rows of a part of the pages, from the tensors' own memory.
  void gather(Part part, std::span<const Cell> cells, std::uint16_t* out);

  /// From a byte `offset` in the tensor of that `name`. Returns false if a save has met a token
  /// that is missing.
  bool read(PagedCells& pages, Part name, std::size_t offset, std::span<std::byte> out,
            Reading reading) noexcept;

  /// Returns false, and does nothing, if the write is no part of a restore.
  bool restore(PagedCells& pages, Part name, std::size_t offset, std::span<const std::byte> bytes);

  /// These keep the remainders in step with the cells, and come before those change.
  void copy_stream(int from, int to) noexcept;
  void forget(Cell first, Cell stop) noexcept;

  /// Gives back the memory that reading and restoring have used.
  void rest() noexcept;

 private:
  struct Served {
    Rows rows;
    RowForm form;
    bool by_channel;
    std::byte* remainders;  // [cells]

    [[nodiscard]] std::byte* remainder(Cell cell) const {
      return remainders + cell * form.remainder_bytes();
    }
  };

  /// Where some bytes of a tensor by channel start.
  struct Place {
    std::size_t channel;
    Cell cell;
  };

  [[nodiscard]] Served& served(Part tensor) { return served_[index_of(tensor)]; }
  [[nodiscard]] std::size_t index_of(Part tensor) const;
  [[nodiscard]] RowForm::Halves halves(const Served& tensor, std::size_t row) const;
  [[nodiscard]] std::byte* whole_rows() const;
  [[nodiscard]] Place place_of(const Served& tensor, std::size_t offset) const;
  template <class Visit>
  void for_each_number(const Served& tensor, std::byte* by_channel, Cell first, Cell stop,
                       std::byte* rows, const Visit& visit) const noexcept;
  template <class Visit>
  void for_each_range(Cell first, Cell stop, const Visit& visit) const noexcept;

  bool read_rows(PagedCells& pages, Part name, Cell first, Cell stop, Reading reading,
                 std::byte* out) noexcept;
  bool read_by_channel(PagedCells& pages, Part name, std::size_t offset, std::span<std::byte> out,
                       Reading reading) noexcept;
  bool restore_rows(PagedCells& pages, Part name, Cell first, Cell stop, const std::byte* rows);
  bool restore_by_channel(PagedCells& pages, Part name, std::size_t offset,
                          std::span<const std::byte> bytes);

  std::vector<LayerRows> tensors_;
  ModelDescription layers_;
  const CellTable& cells_;
  detail::Executor executor_;
  std::vector<Served> served_;
  std::size_t remainder_bytes_ = 0;  // Of a token.
  detail::system::Mapping remainders_;
  std::vector<std::byte> one_row_;

  std::size_t room_row_bytes_ = 0;
  detail::system::Mapping room_;  // For some rows of the pages, and then for as many of a tensor.
  bool room_used_ = false;

  /// llama.cpp takes a tensor by channel a few cells of one channel at a time, so it is made whole.
  detail::system::Mapping image_;
  std::vector<bool> in_image_;  // By cell.
  std::optional<Part> imaged_;
  std::uint64_t imaged_at_ = 0;  // The pages' count of changes.
};

}  // namespace tightkv::llama
