// Clients that each put one new key at a time, over a connection of their own.
#include <functional>
#include <memory>
#include <random>
#include <string>
#include <utility>

#include "bench/compare/closed_loop.h"
#include "bench/compare/compare.h"
#include "bench/support/measure.h"
#include "bench/support/served.h"

namespace qs::bench {
namespace {

constexpr size_t kClients = 32;
constexpr int kRounds = 4;
constexpr double kRoundSeconds = 3;

// A client that has `write` put `value` under a new key each time.
std::function<void()> PutNewKeys(std::function<void(const Batch&)> write, std::string value) {
  return [write = std::move(write), value = std::move(value),
          random = std::mt19937_64(std::random_device()())]() mutable {
    write(Batch().Put(fmt::format("zone/{:016x}/comments", random()), value));
  };
}

}  // namespace

void CompareWrites(Subjects& subjects, Goals& goals) {
  subjects.CloseNodes();
  Served root(subjects.dir(), Role::kRoot, {"--memory", "1GiB"});
  ClosedLoop own("qs", root.process().pid());
  ClosedLoop etcd("etcd", subjects.etcd().pid());
  const std::string value = subjects.data().At(0).value;
  for (size_t i = 0; i < kClients; ++i) {
    const auto write = [client = std::shared_ptr(root.Connect())](const Batch& batch) {
      Must(client->Write(batch));
    };
    own.AddClient(PutNewKeys(write, value));
    etcd.AddClient(PutNewKeys(subjects.etcd().Connect(), value));
  }
  for (int round = 0; round < kRounds; ++round) {
    for (ClosedLoop* loop : {&own, &etcd}) {
      AwaitIdle(loop == &own ? etcd.server() : own.server());
      loop->RunRound(kRoundSeconds);
    }
  }

  Table table({"32 clients", "writes a second", "µs of CPU a write: server", "clients"});
  for (const ClosedLoop* loop : {&own, &etcd}) {
    table.Add({loop->name(), Figure(loop->requests_per_second()), Figure(loop->server_micros()),
               Figure(loop->client_micros())});
  }
  table.Print();
  goals.AtLeast("synced writes from 32 clients: rate over etcd's", 2.5,
                {own.requests_per_second() / etcd.requests_per_second()});
  root.process().Stop(SIGTERM);
}

}  // namespace qs::bench
