// How soon a write is readable elsewhere. The subjects take turns, one small write at a time.
#include <fcntl.h>
#include <unistd.h>

#include <filesystem>
#include <functional>
#include <string>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "bench/compare/compare.h"
#include "bench/peers/empty_call.h"
#include "bench/support/measure.h"
#include "bench/support/served.h"

namespace qs::bench {
namespace {

constexpr int kRounds = 20;
constexpr int kRoundWrites = 100;
constexpr int kWritesPerSecond = 250;
constexpr std::string_view kPrefix = "news/";

struct Path {
  const char* name;
  std::function<void(const Batch&)> write;
  std::function<void(const std::string& key)> await;
  Samples from_start = {};
  Samples from_acknowledgement = {};
};

}  // namespace

void ComparePropagation(Subjects& subjects, Goals& goals) {
  subjects.CloseNodes();
  Served root(subjects.dir(), Role::kRoot, {"--memory", "1GiB"});
  Served replica(subjects.dir(), Role::kReplica,
                 {"--memory", "1GiB", "--upstream", root.address()});
  const auto proxy = Must(Proxy::Open({.dir = subjects.dir() / "proxy",
                                       .upstreams = {replica.address()},
                                       .security = replica.security()}));
  Index index = Must(root.client().Write(Batch().Put("started", "")));
  Check(proxy->WaitFor(index, absl::Minutes(1)));
  // One hop has a root of its own, so that no other follower competes with it, or with the two.
  const std::filesystem::path near_dir = subjects.dir() / "one-hop";
  std::filesystem::remove_all(near_dir);
  std::filesystem::create_directories(near_dir);
  Served near_root(near_dir, Role::kRoot, {"--memory", "1GiB"});
  const auto near_replica = Must(Replica::Open({.dir = near_dir / "replica",
                                                .upstreams = {near_root.address()},
                                                .security = near_root.security()}));
  Check(near_replica->WaitUntilReady(absl::Minutes(1)));
  const auto next_etcd_key = subjects.etcd().Watch(std::string(kPrefix));
  Redis& redis = subjects.redis();
  Redis& redis_replica = subjects.redis_replica();
  AwaitIdle(root.process().pid());

  // What qs cannot do without: a synced append on each node, and a message on each hop. An echo
  // is two messages.
  const int file = open((subjects.dir() / "appended").c_str(), O_WRONLY | O_CREAT | O_TRUNC, 0600);
  const absl::Cleanup close_file = [&] { close(file); };
  const std::function<void()> echo = StartEmptyEchoes();
  const std::string value = subjects.data().At(0).value;
  const auto sync = [&] {
    Require(write(file, value.data(), value.size()) > 0 && fdatasync(file) == 0, "cannot sync");
  };
  const auto read_from = [&index](Node& node) {
    return [&index, &node](const std::string& key) {
      Check(node.WaitFor(index, absl::Minutes(1)));
      Require(Must(node.Get(key)).has_value(), "a follower lacks a write");
    };
  };

  std::vector<Path> paths = {
      {"qs: a proxy, two hops away",
       [&](const Batch& batch) { index = Must(root.client().Write(batch)); }, read_from(*proxy)},
      {"its syncs and hops alone",
       [&](const Batch& /*batch*/) {
         echo();
         sync();
       },
       [&](const std::string& /*key*/) {
         sync();
         echo();
         sync();
       }},
      {"etcd: a watch on the one member", subjects.etcd().Connect(),
       [&](const std::string& key) { Require(next_etcd_key() == key, "etcd lost a write"); }},
      {"qs: a replica, one hop away",
       [&](const Batch& batch) { index = Must(near_root.client().Write(batch)); },
       read_from(*near_replica)},
      {"Redis: a replica, one hop away", [&](const Batch& batch) { redis.Write(batch); },
       [&](const std::string& key) {
         for (const Stopwatch watch; !redis_replica.Contains(key);) {
           Require(watch.seconds() < 60, "Redis's replica lacks a write");
         }
       }}};
  for (int round = 0; round <= kRounds; ++round) {
    for (Path& path : paths) {
      // The first round only warms up: it touches each new process's memory for the first time.
      if (round == 1) path.from_start = path.from_acknowledgement = {};
      Pace pace(kWritesPerSecond);
      for (int i = 0; i < kRoundWrites; ++i, pace.Wait()) {
        const std::string key = fmt::format("{}{}/{}/{}", kPrefix, getpid(), round, i);
        const Batch batch = Batch().Put(key, value);
        path.from_start.Time([&] {
          path.write(batch);
          path.from_acknowledgement.Time([&] { path.await(key); });
        });
      }
    }
  }

  Table table({"µs until readable", "from the acknowledgement: p50", "p99",
               "from the write's start: p50", "p99"});
  for (Path& path : paths) {
    const Latency rest = path.from_acknowledgement.Summarize();
    const Latency whole = path.from_start.Summarize();
    table.Add({path.name, Figure(rest.p50 / 1000), Figure(rest.p99 / 1000),
               Figure(whole.p50 / 1000), Figure(whole.p99 / 1000)});
  }
  table.Print();
  const auto late = [&](size_t path) { return paths[path].from_acknowledgement.Summarize(); };
  goals.AtMost("a write's way to a proxy over its syncs and hops: p50", 1.0,
               {late(0).p50 / late(1).p50});
  goals.AtMost("a write's way to a proxy over its syncs and hops: p99", 1.5,
               {late(0).p99 / late(1).p99});
  goals.AtMost("a write's way to a replica over Redis's: p50", 1.0, {late(3).p50 / late(4).p50});
  near_root.process().Stop(SIGTERM);
  replica.process().Stop(SIGTERM);
  root.process().Stop(SIGTERM);
}

}  // namespace qs::bench
