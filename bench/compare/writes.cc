// Clients that each put one new key at a time, over a connection of their own.
#include <functional>
#include <future>
#include <memory>
#include <random>
#include <vector>

#include "bench/compare/compare.h"
#include "bench/support/measure.h"
#include "bench/support/served.h"

namespace qs::bench {
namespace {

constexpr size_t kClients = 32;
constexpr int kRounds = 4;
constexpr double kRoundSeconds = 3;

using Write = std::function<void(const Batch&)>;

struct Target {
  const char* name;
  pid_t server;
  std::vector<Write> clients = {};
  size_t writes = 0;
  double seconds = 0;
  double server_cpu_seconds = 0;
  double client_cpu_seconds = 0;

  double rate() const { return Ratio(writes, seconds); }
};

void RunRound(Target& target, const std::string& value) {
  target.server_cpu_seconds -= Usage::Of(target.server).cpu_seconds;
  target.client_cpu_seconds -= Usage::Of(getpid()).cpu_seconds;
  const Stopwatch watch;
  std::vector<std::future<size_t>> counts;
  counts.reserve(target.clients.size());
  for (const Write& write : target.clients) {
    counts.push_back(std::async(std::launch::async, [&] {
      std::mt19937_64 random(std::random_device{}());
      size_t writes = 0;
      for (; watch.seconds() < kRoundSeconds; ++writes) {
        write(Batch().Put(fmt::format("zone/{:016x}/comments", random()), value));
      }
      return writes;
    }));
  }
  for (std::future<size_t>& count : counts) target.writes += count.get();
  target.seconds += watch.seconds();
  target.server_cpu_seconds += Usage::Of(target.server).cpu_seconds;
  target.client_cpu_seconds += Usage::Of(getpid()).cpu_seconds;
}

}  // namespace

void CompareWrites(Subjects& subjects, Goals& goals) {
  subjects.CloseNodes();
  Served root(subjects.dir(), Role::kRoot, {"--memory", "1GiB"});
  Target own = {"qs", root.process().pid()};
  Target etcd = {"etcd", subjects.etcd().pid()};
  for (size_t i = 0; i < kClients; ++i) {
    own.clients.emplace_back([client = std::shared_ptr(root.Connect())](const Batch& batch) {
      Must(client->Write(batch));
    });
    etcd.clients.push_back(subjects.etcd().Connect());
  }
  for (int round = 0; round < kRounds; ++round) {
    for (Target* target : {&own, &etcd}) {
      AwaitIdle(target == &own ? etcd.server : own.server);
      RunRound(*target, subjects.data().At(0).value);
    }
  }

  Table table({"32 clients", "writes a second", "µs of CPU a write: server", "clients"});
  for (const Target& target : {own, etcd}) {
    table.Add({target.name, Figure(target.rate()),
               Figure(1e6 * Ratio(target.server_cpu_seconds, target.writes)),
               Figure(1e6 * Ratio(target.client_cpu_seconds, target.writes))});
  }
  table.Print();
  goals.AtLeast("synced writes from 32 clients: rate over etcd's", 2.5, {own.rate() / etcd.rate()});
  root.process().Stop(SIGTERM);
}

}  // namespace qs::bench
