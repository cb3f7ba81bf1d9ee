// NodeStats::reads_refused and reads_failed.
#include <functional>
#include <future>

#include "tests/api/common.h"

namespace qs::test {
namespace {

struct Call {
  const char* name;
  std::function<absl::Status()> run;
};

// Every way to read the key "k" from a node in the present.
std::vector<Call> ReadsOf(Node& node, const ReadOptions& options) {
  static const std::vector<std::string_view> kKeys = {"absent", "k"};
  const auto into = [](auto read) {
    return [read] {
      std::string value;
      return read(value).status();
    };
  };
  const auto get_async = [&] {
    std::promise<Result> answer;
    node.GetAsync("k", options, [&](Result result) { answer.set_value(std::move(result)); });
    return answer.get_future().get().status();
  };
  const auto multi_get_into = [&] {
    Entries entries;
    return node.MultiGetInto(kKeys, entries, options);
  };
  const auto in_snapshot = [&](auto read) {
    return [&, read] {
      const auto snapshot = node.GetSnapshot(options);
      return snapshot.ok() ? read(**snapshot).status() : snapshot.status();
    };
  };
  const auto scan = [&](auto& source) -> absl::StatusOr<Contents> {
    const auto scanner = source.Scan({.read = options});
    return scanner.ok() ? Drain(**scanner) : scanner.status();
  };
  return {
      {"Get", [&] { return node.Get("k", options).status(); }},
      {"GetInto", into([&](std::string& value) { return node.GetInto("k", value, options); })},
      {"GetFirst", into([&](std::string& value) { return node.GetFirst(kKeys, value, options); })},
      {"GetAsync", get_async},
      {"GetStored", [&] { return node.GetStored("k", options).status(); }},
      {"MultiGet",
       [&] {
         return node.MultiGet({"k", "k"}, options).status();
       }},
      {"MultiGetInto", multi_get_into},
      {"Scan", [&, scan] { return scan(node).status(); }},
      {"a snapshot's Get", in_snapshot([&](Snapshot& at) { return at.Get("k", options); })},
      {"its MultiGet", in_snapshot([&](Snapshot& at) { return at.MultiGet({"k"}, options); })},
      {"its Scan", in_snapshot(scan)},
  };
}

// Expects each call to add so much to the two counters, and to fail only if it adds to one.
void ExpectCounted(Node& node, const std::vector<Call>& calls, uint64_t refused, uint64_t failed) {
  for (const auto& [name, run] : calls) {
    const NodeStats before = StatsOf(node);
    const absl::Status status = run();
    SCOPED_TRACE(std::string(name) + ": " + status.ToString());
    const NodeStats after = StatsOf(node);
    EXPECT_EQ(status.ok(), refused + failed == 0);
    EXPECT_EQ(after.reads_refused - before.reads_refused, refused);
    EXPECT_EQ(after.reads_failed - before.reads_failed, failed);
  }
}

TEST(ReadErrors, ANodeThatHasNotCaughtUpRefuses) {
  const TempDir dir;
  const auto replica = Must(Replica::Open({.dir = dir / "replica"}));
  const ReadOptions options;
  std::vector<Call> calls = ReadsOf(*replica, options);
  calls.push_back({"TryGet", [&] { return replica->TryGet("k").value().status(); }});
  calls.push_back({"GetAt", [&] { return replica->GetAt("k", 1).status(); }});
  calls.push_back({"History", [&] { return replica->History("k").status(); }});
  calls.push_back({"Diff", [&] { return replica->Diff(0, 1, [](const Difference&) {}); }});
  calls.push_back({"ListWrites", [&] { return replica->ListWrites({}).status(); }});
  calls.push_back({"GetDigest", [&] { return replica->GetDigest().status(); }});
  ExpectCounted(*replica, calls, /*refused=*/1, /*failed=*/0);
}

TEST(ReadErrors, AStaleViewIsARefusalAndAFailedFetchIsAFailure) {
  const auto cluster = Must(Cluster::Create());
  Put(cluster->root(), "k", "v");
  Proxy& proxy = *Must(cluster->AddProxy(Valueless()));
  const ReadOptions fresh = {.timeout = kPatience, .max_age = Minutes(1)};
  ExpectCounted(proxy, ReadsOf(proxy, fresh), /*refused=*/0, /*failed=*/0);

  const auto snapshot = Must(proxy.GetSnapshot());
  cluster->Disconnect(proxy);
  Must(cluster->AdvanceTime(Minutes(2)));
  Must(cluster->EvictAll(proxy));
  std::vector<Call> calls = ReadsOf(proxy, fresh);
  calls.push_back({"an old snapshot's Get", [&] { return snapshot->Get("k", fresh).status(); }});
  calls.push_back({"its MultiGet", [&] { return snapshot->MultiGet({"k"}, fresh).status(); }});
  calls.push_back({"its Scan", [&] { return snapshot->Scan({.read = fresh}).status(); }});
  ExpectCounted(proxy, calls, /*refused=*/1, /*failed=*/0);

  const ReadOptions hurried = {.timeout = Milliseconds(5)};
  ExpectCounted(proxy, ReadsOf(proxy, hurried), /*refused=*/0, /*failed=*/1);
  ExpectCounted(proxy, {ReadsOf(proxy, kPatiently).front()}, /*refused=*/0, /*failed=*/1);
}

}  // namespace
}  // namespace qs::test
