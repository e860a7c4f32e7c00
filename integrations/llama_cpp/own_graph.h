#pragma once

#include <functional>

#include "host/host.h"
#include "team.h"

namespace tightkv::llama {

/// Calls `work` with the help of as many of ggml's threads as the team last had, by computing a
/// graph of one node. It is for long jobs that llama.cpp asks for outside any graph.
void run_with_team(const ggml::Host& host, Team& team, const std::function<void()>& work);

}  // namespace tightkv::llama
