// What a decoding step owes its lanes besides attention: noting its queries, and sealing a page now
// and then. Done at once for every head, that would make one step in 64 several times as slow. So
// heads take turns, and the work runs beside the step's attention.
#pragma once

#include <optional>
#include <span>

#include "attention/driver.h"
#include "lanes/layer_ref.h"
#include "paging/transaction.h"

namespace tightkv::detail {

class Upkeep final : public SideTasks {
 public:
  /// For at most so many lanes.
  Upkeep(std::size_t lanes, Scratch& scratch);
  ~Upkeep() override;
  Upkeep(const Upkeep&) = delete;
  Upkeep& operator=(const Upkeep&) = delete;

  /// Takes on a layer whose new tokens are written. Declines if they are too many for a step.
  bool take_on(Transaction& transaction, const LayerRef& ref, const Queries& queries);

  [[nodiscard]] std::size_t count() const override { return count_; }
  [[nodiscard]] bool worth_threads() const override { return seals_ != 0; }
  void run(std::size_t index) override;

  /// Puts the sealed pages in their lanes, once attention no longer reads those.
  void install();

 private:
  struct Task {
    LayerRef ref;
    const Queries* queries;
    int head;
    Page* due;  // Null if there is nothing to seal.
    std::optional<NewPage> sealed;
  };

  Task* tasks_;
  std::size_t count_ = 0;
  std::size_t seals_ = 0;
};

}  // namespace tightkv::detail
