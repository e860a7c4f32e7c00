#pragma once

#include <memory>
#include <optional>
#include <span>

#include "store/identity.h"

namespace tightkv::llama {

/// What is known of a graph before its inputs are read.
struct Study {
  Study(const ggml::Host& host, std::span<ggml::Tensor* const> nodes);

  Anatomy anatomy;
  std::optional<Identity> identity;  // If the graph is storable.
};

/// llama.cpp uses one graph for many tokens, so each thread remembers its last few.
std::shared_ptr<const Study> study_of(const ggml::Host& host, std::span<ggml::Tensor* const> nodes);

/// For a graph that is not followed: takes the names from all the cells that it may change.
void forget_what_changes(const ggml::Host& host, const Anatomy& graph) noexcept;

}  // namespace tightkv::llama
