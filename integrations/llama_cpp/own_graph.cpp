#include "own_graph.h"

#include <atomic>
#include <exception>
#include <new>

namespace tightkv::llama {

void run_with_team(const ggml::Host& host, Team& team, const std::function<void()>& work) {
  if (team.size() == 1) return work();
  struct Job {
    Team& team;
    const std::function<void()>& work;
    std::exception_ptr failure{};
    std::atomic<bool> finished{false};
  } job{team, work};
  const auto run = [](ggml::Tensor* /*node*/, int thread, int threads, void* argument) {
    Job& own = *static_cast<Job*>(argument);
    own.team.join(thread, threads, own.finished, own.failure, own.work);
  };

  const auto context = host.context(1 << 12);
  ggml::Graph* graph = host.new_graph_custom(context.get(), 1, false);
  host.build_forward_expand(graph, host.custom_4d(context.get(), ggml::kFloat32, 1, 1, 1, 1,
                                                  nullptr, 0, run, ggml::kAllThreads, &job));
  const std::shared_ptr<ggml::Backend> backend(host.backend_dev_init(host.cpu, nullptr),
                                               host.backend_free);
  void* set_threads = host.backend_reg_get_proc_address(host.backend_dev_backend_reg(host.cpu),
                                                        "ggml_backend_set_n_threads");
  if (!backend || set_threads == nullptr) return work();
  reinterpret_cast<void (*)(ggml::Backend*, int)>(set_threads)(backend.get(), team.size());
  if (host.backend_graph_compute(backend.get(), graph) != ggml::kSuccess) throw std::bad_alloc();
  if (job.failure) std::rethrow_exception(job.failure);
}

}  // namespace tightkv::llama
