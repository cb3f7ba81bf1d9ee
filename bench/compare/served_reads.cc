// What it costs a server to answer a client's read of a key that is in memory.
#include <memory>
#include <string>
#include <vector>

#include "bench/compare/closed_loop.h"
#include "bench/compare/compare.h"
#include "bench/support/measure.h"
#include "bench/support/served.h"

namespace qs::bench {
namespace {

constexpr int kRounds = 4;
constexpr double kRoundSeconds = 1.5;

}  // namespace

void CompareServedReads(Goals& goals) {
  const Record record = Synthetic{.keys = 1, .value_bytes = 290}.At(0);
  const ScratchDir dir;
  Served root(dir.path(), Role::kRoot, {});
  const Etcd etcd(dir.path() / "etcd");
  Must(root.client().Write(Batch().Put(record.key, record.value)));
  etcd.Connect()(Batch().Put(record.key, record.value));
  const auto check = [&](const std::string& value) {
    Require(value == record.value, "a read gave a wrong value");
  };

  Table table({"a hot key", "clients", "reads a second", "µs of the server's CPU a read"});
  std::vector<double> ratios;
  for (const size_t clients : {1, 16}) {
    ClosedLoop own("qs", root.process().pid());
    ClosedLoop peer("etcd, serializable", etcd.pid());
    for (size_t i = 0; i < clients; ++i) {
      own.AddClient([&, client = std::shared_ptr(root.Connect())] {
        check(Must(client->Get(record.key)).value().value);
      });
      peer.AddClient([&, get = etcd.ConnectReader()] { check(get(record.key)); });
    }
    for (int round = 0; round < kRounds; ++round) {
      for (ClosedLoop* loop : {&own, &peer}) loop->RunRound(kRoundSeconds);
    }
    for (const ClosedLoop* loop : {&own, &peer}) {
      table.Add({loop->name(), std::to_string(clients), Figure(loop->requests_per_second()),
                 Figure(loop->server_micros())});
    }
    ratios.push_back(own.server_micros() / peer.server_micros());
  }
  table.Print();
  goals.AtMost("Client::Get from 1 and 16 clients: server CPU over etcd's", 0.5, ratios);
  root.process().Stop(SIGTERM);
}

}  // namespace qs::bench
