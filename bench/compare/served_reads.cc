// What it costs a server to answer a client's read of a key that is in memory.
#include <functional>
#include <future>
#include <memory>
#include <string>
#include <vector>

#include "bench/compare/compare.h"
#include "bench/support/measure.h"
#include "bench/support/served.h"

namespace qs::bench {
namespace {

constexpr int kRounds = 4;
constexpr double kRoundSeconds = 1.5;

// Returns the key's value.
using Get = std::function<std::string(const std::string&)>;

struct Target {
  const char* name;
  pid_t server;
  std::vector<Get> clients = {};
  size_t reads = 0;
  double seconds = 0;
  double server_cpu_seconds = 0;

  double cpu_micros() const { return 1e6 * Ratio(server_cpu_seconds, reads); }
};

void RunRound(Target& target, const Record& record) {
  target.server_cpu_seconds -= Usage::Of(target.server).cpu_seconds;
  const Stopwatch watch;
  std::vector<std::future<size_t>> counts;
  counts.reserve(target.clients.size());
  for (const Get& get : target.clients) {
    counts.push_back(std::async(std::launch::async, [&] {
      size_t reads = 0;
      for (; watch.seconds() < kRoundSeconds; ++reads) {
        Require(get(record.key) == record.value, "a read gave a wrong value");
      }
      return reads;
    }));
  }
  for (std::future<size_t>& count : counts) target.reads += count.get();
  target.seconds += watch.seconds();
  target.server_cpu_seconds += Usage::Of(target.server).cpu_seconds;
}

}  // namespace

void CompareServedReads(Goals& goals) {
  const Record record = Synthetic{.keys = 1, .value_bytes = 290}.At(0);
  const ScratchDir dir;
  Served root(dir.path(), Role::kRoot, {});
  const Etcd etcd(dir.path() / "etcd");
  Must(root.client().Write(Batch().Put(record.key, record.value)));
  etcd.Connect()(Batch().Put(record.key, record.value));

  Table table({"a hot key", "clients", "reads a second", "µs of the server's CPU a read"});
  std::vector<double> ratios;
  for (const size_t clients : {1, 16}) {
    Target own = {"qs", root.process().pid()};
    Target peer = {"etcd, serializable", etcd.pid()};
    for (size_t i = 0; i < clients; ++i) {
      own.clients.emplace_back([client = std::shared_ptr(root.Connect())](const std::string& key) {
        return Must(client->Get(key)).value().value;
      });
      peer.clients.push_back(etcd.ConnectReader());
    }
    for (int round = 0; round < kRounds; ++round) {
      for (Target* target : {&own, &peer}) RunRound(*target, record);
    }
    for (const Target* target : {&own, &peer}) {
      table.Add({target->name, std::to_string(clients),
                 Figure(Ratio(target->reads, target->seconds)), Figure(target->cpu_micros())});
    }
    ratios.push_back(own.cpu_micros() / peer.cpu_micros());
  }
  table.Print();
  goals.AtMost("Client::Get from 1 and 16 clients: server CPU over etcd's", 0.5, ratios);
  root.process().Stop(SIGTERM);
}

}  // namespace qs::bench
