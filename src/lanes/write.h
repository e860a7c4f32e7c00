#pragma once

#include "lanes/layer_ref.h"
#include "paging/transaction.h"

namespace tightkv::detail {

/// Adds tokens to the layer's open pages. Returns false, with the transaction to be dropped, if a
/// value is not finite or overflows the lane's dtype.
[[nodiscard]] bool write_tokens(Transaction& transaction, const LayerRef& ref, const Tensor& k,
                                const Tensor& v);

/// Moves keys, `rows`[..][width], as Kernels::turn_and_stretch does, and stores them in an open
/// page.
void store_turned_keys(const LayerRef& ref, std::int64_t by, float stretch, std::span<float> rows,
                       const PageView& page, int slot);

}  // namespace tightkv::detail
