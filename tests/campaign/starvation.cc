#include "tests/campaign/starvation.h"

#include <poll.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <filesystem>
#include <vector>

#include "lib/util/test_point.h"

namespace qs::campaign {
namespace {

int PickMilliseconds(Dice& dice) {
  return static_cast<int>(dice.Between(1, dice.OneIn(32) ? 2000 : dice.OneIn(4) ? 200 : 20));
}

void SleepInHandler(int /*signal*/, siginfo_t* info, void* /*context*/) {
  const int saved = errno;
  poll(nullptr, 0, info->si_value.sival_int);
  errno = saved;
}

}  // namespace

void StarveSomeThreads(Dice& dice) {
  struct sigaction action = {};
  action.sa_sigaction = SleepInHandler;
  action.sa_flags = SA_SIGINFO | SA_RESTART;
  sigaction(SIGUSR1, &action, nullptr);

  std::vector<pid_t> threads;
  for (const auto& task : std::filesystem::directory_iterator("/proc/self/task")) {
    const pid_t thread = std::stoi(task.path().filename());
    if (thread != gettid()) threads.push_back(thread);
  }
  for (uint64_t left = dice.Between(1, 6); left > 0; --left) {
    siginfo_t info = {};
    info.si_code = SI_QUEUE;
    info.si_value.sival_int = PickMilliseconds(dice);
    syscall(SYS_rt_tgsigqueueinfo, getpid(), dice.Pick(threads), SIGUSR1, &info);
  }
}

#ifdef QS_TEST_POINTS

bool PauseAtATestPoint(uint64_t seed) {
  Dice dice(seed);
  internal::TestPoint& point = *dice.Pick(internal::TestPoint::All());
  point.PauseNextThread(PickMilliseconds(dice));
  return true;
}

std::map<std::string, uint64_t> TestPointsReached() {
  std::map<std::string, uint64_t> reached;
  for (const internal::TestPoint* point : internal::TestPoint::All()) {
    reached[point->name()] = point->reached();
  }
  return reached;
}

#else

bool PauseAtATestPoint(uint64_t /*seed*/) { return false; }
std::map<std::string, uint64_t> TestPointsReached() { return {}; }

#endif

}  // namespace qs::campaign
