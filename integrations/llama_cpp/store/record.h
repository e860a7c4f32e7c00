// Gives the store what a batch has added to the caches.
#pragma once

#include <functional>

#include "store/named_batch.h"

namespace tightkv::llama {

/// Comes before the graph. A long prompt that has just ended keeps its last tokens exact for good,
/// since other questions may follow it.
void record_ends_of_prompts(NamedBatch& batch);

/// `wait` returns once the devices have computed the graph. `needs_outputs` says whether a later
/// hit could not compute them.
void record(NamedBatch& batch, const std::function<void()>& wait,
            const std::function<bool()>& needs_outputs);

}  // namespace tightkv::llama
