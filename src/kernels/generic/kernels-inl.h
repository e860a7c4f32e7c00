// Every kernel, written once over the vector layer that kernels/prelude.h describes. Each file uses
// those above it.

// clang-format off
#include "kernels/generic/exponential-inl.h"
#include "kernels/generic/rows-inl.h"
#include "kernels/generic/rotation-inl.h"
#include "kernels/generic/rope-inl.h"
#include "kernels/generic/codes-inl.h"
#include "kernels/generic/balance-inl.h"
#include "kernels/generic/round-inl.h"
#include "kernels/generic/encode-inl.h"
#include "kernels/generic/prefetch-inl.h"
#include "kernels/generic/decode-inl.h"
#include "kernels/generic/marked_rows-inl.h"
#include "kernels/generic/moments-inl.h"
#include "kernels/generic/float_product-inl.h"
#include "kernels/generic/code_product-inl.h"
#include "kernels/generic/queries-inl.h"
#include "kernels/generic/latent-inl.h"
#include "kernels/generic/logits-inl.h"
#include "kernels/generic/page_walk-inl.h"
#include "kernels/generic/strip_attention-inl.h"
#include "kernels/generic/panels/product-inl.h"
#include "kernels/generic/panels/operands-inl.h"
#include "kernels/generic/panels/logits-inl.h"
#include "kernels/generic/panels/output-inl.h"
#include "kernels/generic/panels/attention-inl.h"
#include "kernels/generic/attend-inl.h"
#include "kernels/generic/weigh-inl.h"
#include "kernels/generic/engines/kernels-inl.h"
// clang-format on

constexpr Kernels kTable{
    .load_row = load_row,
    .store_row = store_row,
    .store_tokens = store_tokens,
    .key_spreads = key_spreads,
    .encode = encode,
    .decode = decode,
    .round_rows = round_rows,
    .hide_record = hide_record,
    .reveal_record = reveal_record,
    .snap_to_codes = snap_to_codes,
    .turn = turn,
    .turn_and_stretch = turn_and_stretch,
    .turn_keys_apart = turn_keys_apart,
    .attend = attend,
    .weigh = weigh,
    .update_moments = update_moments,
    .factor_moments = factor_moments,
    .multiply = multiply,
    .engines = &kEngineTable,
};
