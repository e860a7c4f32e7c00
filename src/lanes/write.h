#pragma once

#include "lanes/layer_ref.h"
#include "paging/transaction.h"

namespace tightkv::detail {

/// Adds tokens to the layer's open pages. Returns false, with the transaction to be dropped, if a
/// value is not finite or overflows the lane's dtype.
[[nodiscard]] bool write_tokens(Transaction& transaction, const LayerRef& ref, const Tensor& k,
                                const Tensor& v);

}  // namespace tightkv::detail
