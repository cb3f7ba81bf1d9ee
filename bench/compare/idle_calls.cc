// What thousands of idle watchers and followers cost a root. A second root without the watchers
// takes turns with it, so that a noisy moment falls on both.
#include <algorithm>
#include <atomic>
#include <filesystem>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "bench/compare/compare.h"
#include "bench/support/measure.h"
#include "bench/support/served.h"
#include "lib/rpc/client/async_stream.h"
#include "lib/rpc/encoding.h"
#include "lib/storage/format.h"
#include "qs/v1/data.pb.h"
#include "qs/v1/replication.pb.h"

namespace qs::bench {
namespace {

constexpr size_t kWatchers = 5000;
constexpr size_t kFollowers = 1000;
constexpr size_t kConnections = 200;
constexpr double kSeconds = 8;

// A served root and its callers. They are bare calls that take all that they are sent, since a
// thousand real followers would leave the root none of this machine.
class Crowded {
 public:
  explicit Crowded(const std::filesystem::path& dir) : root_(dir, Role::kRoot, {}) {
    for (size_t i = 0; i < kConnections; ++i) {
      connections_.push_back(
          Must(internal::Connection::Open(root_.address(), root_.security(), "default")));
    }
    Write();
  }
  ~Crowded() {
    for (const auto& connection : connections_) connection->Close();
  }

  void AddWatchers() {
    for (size_t i = 0; i < kWatchers; ++i) {
      v1::WatchRequest request;
      request.set_prefix(fmt::format("idle/{}/", i));
      Start("/qs.v1.Data/Watch", request, /*follower=*/false);
    }
    Await([&] { return counts_->begun == calls_; });
  }

  void AddFollowers() {
    for (; followers_ < kFollowers; ++followers_) {
      v1::FollowRequest request;
      request.set_after(root_.client().index());
      request.set_follower(followers_ + 1);
      request.set_format(internal::kNewestFormat);
      Start("/qs.v1.Replication/Follow", request, /*follower=*/true);
    }
    Await([&] { return counts_->begun == calls_; });
  }

  // Times a write outside the watchers' prefixes, and then waits until every follower has it.
  void TimeWrite(Samples& samples) {
    const size_t entries = counts_->entries + followers_;
    samples.Time([&] { Write(); });
    Await([&] { return counts_->entries >= entries; });
  }

  size_t dropped() const { return counts_->ended; }
  size_t most_threads() const { return most_threads_; }
  Usage usage() const { return root_.usage(); }

 private:
  struct Counts {
    std::atomic<size_t> begun = 0;
    std::atomic<size_t> entries = 0;
    std::atomic<size_t> ended = 0;
  };

  void Write() { Must(root_.client().Write(Batch().Put("busy", std::to_string(++writes_)))); }

  void Start(const char* method, const google::protobuf::MessageLite& request, bool follower) {
    const auto call =
        std::make_shared<internal::AsyncStream>(connections_[calls_++ % kConnections], method);
    call->Write(internal::Encode(request), /*last=*/true);
    Read(call, counts_, follower, /*first=*/true);
  }

  static void Read(const std::shared_ptr<internal::AsyncStream>& call,
                   const std::shared_ptr<Counts>& counts, bool follower, bool first) {
    call->Read([call, counts, follower, first](absl::StatusOr<grpc::ByteBuffer> bytes) {
      if (!bytes.ok()) return void(++counts->ended);
      v1::Frame frame;
      if (follower && internal::Parse(*bytes, frame) && frame.has_entries()) ++counts->entries;
      if (first) ++counts->begun;
      Read(call, counts, follower, /*first=*/false);
    });
  }

  void Await(const std::function<bool()>& done) {
    const auto done_or_dropped = [&] {
      const std::filesystem::directory_iterator threads(
          fmt::format("/proc/{}/task", root_.process().pid()));
      most_threads_ = std::max<size_t>(most_threads_, std::distance(begin(threads), end(threads)));
      return done() || dropped() > 0;
    };
    Require(Eventually(60, done_or_dropped), "the root did not serve all its callers");
  }

  Served root_;
  std::vector<std::shared_ptr<internal::Connection>> connections_;
  const std::shared_ptr<Counts> counts_ = std::make_shared<Counts>();
  size_t calls_ = 0;
  size_t followers_ = 0;
  size_t writes_ = 0;
  size_t most_threads_ = 0;
};

}  // namespace

void MeasureIdleCalls(Goals& goals) {
  const ScratchDir dirs[2];
  Crowded plain(dirs[0].path());
  Crowded watched(dirs[1].path());
  Table table({"followers", "watchers", "write, µs: p50", "p99", "most threads", "resident MiB"});
  const auto compare = [&](size_t followers) {
    Samples without;
    Samples with;
    for (const Stopwatch watch; watch.seconds() < kSeconds;) {
      plain.TimeWrite(without);
      watched.TimeWrite(with);
    }
    const auto add_row = [&](const Crowded& root, size_t watchers, Samples& samples) {
      const Latency latency = samples.Summarize();
      table.Add({std::to_string(followers), std::to_string(watchers), Figure(latency.p50 / 1000),
                 Figure(latency.p99 / 1000), std::to_string(root.most_threads()),
                 Figure(Ratio(root.usage().resident_bytes, 1 << 20))});
      return latency.p50;
    };
    const double base = add_row(plain, 0, without);
    return add_row(watched, kWatchers, with) / base;
  };

  watched.AddWatchers();
  const double alone = compare(0);
  plain.AddFollowers();
  watched.AddFollowers();
  const double followed = compare(kFollowers);
  table.Print();
  goals.AtMost("5,000 watchers and 1,000 followers: threads", 48,
               {static_cast<double>(watched.most_threads())});
  goals.AtMost("5,000 watchers and 1,000 followers: dropped", 0,
               {static_cast<double>(plain.dropped() + watched.dropped())});
  goals.AtMost("a write beside 5,000 watchers over one without: no followers, 1,000", 1.1,
               {alone, followed});
}

}  // namespace qs::bench
