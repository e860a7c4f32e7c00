#pragma once

#include <cstddef>

#include "paging/lane.h"
#include "paging/pool.h"

namespace tightkv::detail {

/// Makes a call all or nothing. Announce a change with `edit`, then make it in place; unless
/// `commit` succeeds, the destructor undoes it. The cost follows the pages edited, not those held.
///
/// In between, a block that leaves a lane goes to `Pool::retire`, a lane's page list never gives up
/// capacity, and the only bytes of an older block that may be written are the unused slots of an
/// unshared open page. A thread has one transaction at a time.
class Transaction {
 public:
  explicit Transaction(Pool& pool);
  ~Transaction();
  Transaction(const Transaction&) = delete;
  Transaction& operator=(const Transaction&) = delete;

  void edit(Layer& layer);

  /// The lane's header is about to change, and its pages from index `first_page` on.
  void edit(Lane& lane, std::size_t first_page);

  /// Throws CacheFull if the result is above the pool's limit.
  void commit();

 private:
  struct Log;

  void check_room(Pool::Ledger& ledger);

  Pool& pool_;
  Log* log_;
};

}  // namespace tightkv::detail
