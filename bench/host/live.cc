#include "qs/live.h"

#include <algorithm>
#include <atomic>
#include <future>
#include <latch>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "bench/host/host.h"
#include "bench/support/measure.h"
#include "bench/support/table.h"
#include "qs/store.h"

namespace qs::bench {
namespace {

struct Settings {
  size_t limit = 0;
};

// The nanoseconds for each call of `read` on the slowest of `threads`, in the median turn.
template <typename Read>
double TimeReads(int threads, const Read& read) {
  constexpr size_t kTurns = 5;
  constexpr size_t kReads = 4'000'000;
  std::vector<double> turns(kTurns);
  for (double& turn : turns) {
    std::latch start(threads);
    const auto time = [&] {
      start.arrive_and_wait();
      const Stopwatch watch;
      size_t sum = 0;
      for (size_t i = 0; i < kReads; ++i) sum += read();
      const double nanoseconds = watch.nanoseconds();
      Require(sum == kReads, "a wrong answer");
      return nanoseconds / kReads;
    };
    std::vector<std::future<double>> readers(threads);
    for (std::future<double>& reader : readers) reader = std::async(std::launch::async, time);
    for (std::future<double>& reader : readers) turn = std::max(turn, reader.get());
  }
  std::ranges::sort(turns);
  return turns[kTurns / 2];
}

}  // namespace

void MeasureLive() {
  const ScratchDir dir;
  const auto root = Must(Store::Open({.dir = dir.path() / "root"}));
  Must(root->Write(Batch().Put("settings/revision", "0")));
  const auto live =
      Must(Live<Settings>::Open(*root, {.prefix = "settings/"}, [](const LiveContents& contents) {
        return Settings{contents.size()};
      }));
  Check(live->WaitUntilReady(absl::Seconds(30)));

  Table table({"ns to take, read and drop the object", "1 thread", "2 threads"});
  const auto add = [&](const char* name, const auto& read) {
    table.Add({name, Figure(TimeReads(1, read)), Figure(TimeReads(2, read))});
  };
  const auto read_live = [&] { return live->Get()->limit; };
  add("`Live::Get`", read_live);
  {
    std::atomic<bool> done = false;
    std::future<void> writer = std::async(std::launch::async, [&] {
      Pace pace(100);
      for (int revision = 1; !done; ++revision, pace.Wait()) {
        Must(root->Write(Batch().Put("settings/revision", std::to_string(revision))));
      }
    });
    const absl::Cleanup stop = [&] { done = true; };
    add("`Live::Get`, with 100 changes a second", read_live);
    done = true;
    writer.get();
  }

  const auto shared = std::make_shared<const Settings>(Settings{1});
  std::mutex mutex;
  const auto copy_under_mutex = [&] {
    const std::lock_guard lock(mutex);
    return std::shared_ptr(shared);
  };
  add("a `shared_ptr` under a mutex", [&] { return copy_under_mutex()->limit; });
  table.Print();
}

}  // namespace qs::bench
