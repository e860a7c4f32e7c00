// What a machine with few cores can show about many threads: how much of a call no other thread
// could help with, what cutting it into more shares costs, and what threads without a core cost.
//
//   c++ -std=c++20 -O2 threads.cpp $(pkg-config --cflags --libs tightkv)
#include <cstdio>
#include <thread>

#include "random_layer.h"

namespace {

constexpr int kTokens = 32'000;
constexpr int kRounds = 5;

/// Runs every task on the calling thread, and adds the time that they take to `shareable`.
tightkv::ParallelFor timed_into(double& shareable) {
  return {[](void* sum, std::size_t count, tightkv::ParallelFor::Task task, void* argument) {
            *static_cast<double*>(sum) += seconds_for([&] {
              for (std::size_t i = 0; i < count; ++i) task(argument, i);
            });
          },
          &shareable};
}

void compare(Shape shape, int queries, int threads, int cores) {
  shape.layer.format = tightkv::Format::kInt4;
  const auto with = [&](int count, tightkv::ParallelFor parallel_for = {}) {
    return RandomLayer({.layers = {shape.layer}, .threads = count, .parallel_for = parallel_for},
                       shape.heads, kTokens, queries);
  };
  const auto time = [&](RandomLayer& layer) {
    std::this_thread::sleep_for(
        std::chrono::milliseconds(20));  // Lets other threads stop spinning.
    return seconds_for([&] {
      for (int token = 0; token < 64; token += queries) layer.step();
    });
  };
  double shareable = 0;
  RandomLayer alone = with(1);
  RandomLayer divided = with(threads, timed_into(shareable));
  RandomLayer fitting = with(cores);
  RandomLayer crowded = with(threads);
  std::vector<double> serial;
  std::vector<double> work;
  std::vector<double> crowding;
  for (int round = 0; round < kRounds; ++round) {
    shareable = 0;
    const double whole = time(divided);
    serial.push_back(1 - shareable / whole);
    work.push_back(whole / time(alone));
    crowding.push_back(time(crowded) / time(fitting));
  }
  std::printf(
      "%-12s%3d queries, %2d threads: %.2f%% serial, %.2fx the work of one, %.2fx the time of %d\n",
      shape.name, queries, threads, 100 * median(serial), median(work), median(crowding), cores);
}

}  // namespace

int main() {
  const auto cores = static_cast<int>(std::thread::hardware_concurrency());
  for (const Shape& shape : popular_shapes()) {
    for (const int queries : {1, 8, 64}) compare(shape, queries, 16, cores);
  }
}
