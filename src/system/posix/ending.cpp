#include <fcntl.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <thread>

#include "system/process.h"

namespace tightkv::detail::system {
namespace {

/// A signal's handler may do next to nothing, so it tells a thread through a pipe.
std::array<int, 2> ending_pipe{};
pid_t process_with_listener = 0;

void end_by(int signal) {
  std::signal(signal, SIG_DFL);
  kill(getpid(), signal);
}

void tell_listener(int signal) {
  const int saved = errno;
  struct sigaction now {};
  // A later handler may pass the signal on to this one, and then decides for itself.
  if (sigaction(signal, nullptr, &now) == 0 && now.sa_handler == tell_listener) {
    std::signal(signal, SIG_DFL);  // A second request does not wait.
    if (getpid() != process_with_listener || write(ending_pipe[1], &signal, sizeof(signal)) < 0)
      end_by(signal);
  }
  errno = saved;
}

void listen(void (*call)()) {
  int signal = 0;
  while (read(ending_pipe[0], &signal, sizeof(signal)) < 0 && errno == EINTR) {
  }
  if (signal == 0) return;
  call();
  end_by(signal);
}

}  // namespace

void call_before_ending(void (*call)()) {
  std::atexit(call);
  if (pipe(ending_pipe.data()) != 0) return;
  for (const int end : ending_pipe) fcntl(end, F_SETFD, FD_CLOEXEC);
  std::thread(listen, call).detach();
  process_with_listener = getpid();
  for (const int signal : {SIGTERM, SIGINT, SIGHUP}) {
    struct sigaction action {};
    if (sigaction(signal, nullptr, &action) != 0 || action.sa_handler != SIG_DFL) continue;
    action.sa_handler = tell_listener;
    action.sa_flags = SA_RESTART;
    sigaction(signal, &action, nullptr);
  }
}

}  // namespace tightkv::detail::system
