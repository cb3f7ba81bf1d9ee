#include <chrono>
#include <filesystem>
#include <fstream>
#include <map>
#include <string>
#include <thread>

#include "bench/host/host.h"
#include "bench/support/deployment.h"
#include "bench/support/measure.h"
#include "bench/support/process.h"
#include "bench/support/table.h"
#include "fmt/core.h"
#include "qs/proxy.h"
#include "qs/store.h"

namespace qs::bench {
namespace {

struct Thread {
  std::string name;
  uint64_t sleeps = 0;  // Voluntary context switches, each of which ends with a wake-up.
};

// By id.
std::map<std::string, Thread> ThreadsOfThisProcess() {
  std::map<std::string, Thread> threads;
  for (const auto& task : std::filesystem::directory_iterator("/proc/self/task")) {
    std::ifstream status(task.path() / "status");
    for (std::string word; status >> word;) {
      if (word == "Name:") status >> threads[task.path().filename()].name;
      if (word == "voluntary_ctxt_switches:") status >> threads[task.path().filename()].sleeps;
    }
  }
  return threads;
}

}  // namespace

void MeasureIdleProxy() {
  constexpr int kSettleSeconds = 20;  // Spare threads end after ten.
  constexpr int kSeconds = 20;
  const ScratchDir dir;
  Must(Must(Store::Open({.dir = dir.path() / "root"}))->Write(Batch().Put("key", "value")));
  const Security security = TokenIn(dir.path());
  const std::string address = fmt::format("127.0.0.1:{}", FreePort());
  // Not a Served, whose client would be counted.
  Process root({"qs", "serve", "--role", "root", "--dir", dir.path() / "root", "--listen", address,
                "--token-file", security.token_file},
               dir.path() / "root.log");
  const auto proxy = Must(
      Proxy::Open({.dir = dir.path() / "proxy", .upstreams = {address}, .security = security}));
  while (!proxy->WaitUntilReady(absl::Seconds(1)).ok()) root.RequireRunning();
  Require(Must(proxy->Get("key")).has_value(), "a wrong answer");

  std::this_thread::sleep_for(std::chrono::seconds(kSettleSeconds));
  std::map<std::string, Thread> before = ThreadsOfThisProcess();
  std::this_thread::sleep_for(std::chrono::seconds(kSeconds));
  const std::map<std::string, Thread> after = ThreadsOfThisProcess();
  Require(proxy->position().age < absl::Seconds(3), "the proxy has lost its parent");

  struct Cost {
    int threads = 0;
    uint64_t wake_ups = 0;
  };
  std::map<std::string, Cost> by_name;
  Cost total;
  for (const auto& [id, thread] : after) {
    for (Cost* cost : {&by_name[thread.name], &total}) {
      ++cost->threads;
      cost->wake_ups += thread.sleeps - before[id].sleeps;
    }
  }
  Table table({"an idle proxy", "threads", "wake-ups a second"});
  const auto add = [&](const std::string& name, const Cost& cost) {
    table.Add({name, std::to_string(cost.threads), Figure(Ratio(cost.wake_ups, kSeconds))});
  };
  for (const auto& [name, cost] : by_name) add("`" + name + "`", cost);
  add("all, with the host's one", total);
  table.Print();
}

}  // namespace qs::bench
