// A value is encoded once, at the root, and decoded only for the caller.
#include "tests/api/common.h"

namespace qs::test {
namespace {

StoredEntry Stored(Reader& reader, std::string_view key) {
  return Must(reader.GetStored(key)).value();
}

TEST(Compression, AppliesToLargeValuesThatShrink) {
  const TempDir temp;
  const auto store = Must(Store::Open({.dir = temp.path()}));
  Put(*store, "text", Text(kMiB, 1));
  const std::string frame = Stored(*store, "text").bytes;
  ASSERT_GT(frame.size(), 4 * kKiB);
  const struct {
    const char* name;
    std::string value;
    Encoding want;
  } cases[] = {
      {"below the threshold", Text(4095, 1), Encoding::kRaw},
      {"at the threshold", Text(4096, 1), Encoding::kZstd},
      {"the largest, all zeros", std::string(kMaxValueBytes, '\0'), Encoding::kZstd},
      {"random", RandomBytes(64 * kKiB, 1), Encoding::kRaw},
      {"the user's own zstd frame", frame, Encoding::kRaw},
      {"a short start of a frame", frame.substr(0, 100), Encoding::kRaw},
  };
  for (const auto& c : cases) {
    SCOPED_TRACE(c.name);
    Put(*store, "k", c.value);
    const StoredEntry stored = Stored(*store, "k");
    EXPECT_EQ(stored.encoding, c.want);
    EXPECT_EQ(stored.length, c.value.size());
    EXPECT_EQ(stored.bytes.size() < c.value.size(), c.want == Encoding::kZstd);
    EXPECT_THAT(store->Get("k"), Holds(c.value));
  }
}

TEST(Compression, SettingsMayChangeOverADatabasesLife) {
  Deployment deployment;
  RootHost& root = deployment.root();
  ProxyHost& proxy = deployment.AddProxy(Valueless());
  const std::string value = Text(8 * kKiB, 1);
  const Index first = Put(*root, "first", value);
  const struct {
    CompressionOptions options;
    size_t size;
    Encoding want;
  } cases[] = {
      {{.min_bytes = kMaxValueBytes + 1}, 64 * kKiB, Encoding::kRaw},
      {{.level = 19, .min_bytes = 500}, 500, Encoding::kZstd},
      {{.level = 1, .min_bytes = 0}, 0, Encoding::kRaw},
  };
  for (const auto& c : cases) {
    SCOPED_TRACE(c.size);
    root.options.compression = c.options;
    root.Restart();
    Must(root->Write(Batch().Put("k", Text(c.size, 2)).Put("first", value)));
    EXPECT_EQ(Stored(*root, "k").encoding, c.want);
    deployment.CatchUp(*proxy);
    ASSERT_TRUE(EventuallyReachesItsReplicas(*proxy));
    EXPECT_THAT(proxy->Get("k"), Holds(Text(c.size, 2)));
    EXPECT_THAT(proxy->Get("first"), Holds(value, first)) << "the same bytes, however encoded";
  }
}

TEST(Compression, OneEncodeInAllAndOneDecodeOnEachNode) {
  Deployment deployment;
  RootHost& root = deployment.root();
  Forwarder log_link(root.port());
  ReplicaHost& by_log = deployment.AddReplica({.upstreams = {log_link.address()}});
  const std::string value = Text(4 * kMiB, 1);
  Put(*root, "k", value);
  deployment.CatchUp(*by_log);
  Forwarder link(by_log.port());
  ReplicaHost& by_snapshot = deployment.AddReplica({.upstreams = {link.address()}});
  ProxyHost& proxy = deployment.AddProxy({.upstreams = {link.address()}, .cache = {.window = {}}});

  EXPECT_THAT(deployment.Connect(proxy.address())->Get("k"), Holds(value));
  const StoredEntry encoded = Stored(*root, "k");
  ASSERT_LT(encoded.bytes.size(), value.size() / 10);
  for (Node* node : std::initializer_list<Node*>{&*root, &*by_log, &*by_snapshot, &*proxy}) {
    EXPECT_TRUE(Stored(*node, "k").bytes == encoded.bytes);
    EXPECT_EQ(StatsOf(*node).encodes, node == &*root ? 1U : 0U);
    EXPECT_EQ(StatsOf(*node).decodes, 0U);
    for (int i = 0; i < 3; ++i) EXPECT_THAT(node->Get("k"), Holds(value));
    // A node that has loaded the value ahead has decoded it already, and not for a caller.
    EXPECT_LE(StatsOf(*node).decodes, 1U);
  }
  EXPECT_EQ(root.stats().encode_input_bytes, value.size());
  EXPECT_EQ(root.stats().encode_output_bytes, encoded.bytes.size());
  EXPECT_EQ(proxy.stats().fetched_bytes, encoded.bytes.size());
  EXPECT_LT(log_link.bytes_from_target(), value.size() / 8);
  EXPECT_LT(link.bytes_from_target(), value.size() / 4);
  for (const std::string& dir : {root.options.dir, by_snapshot.options.dir, proxy.options.dir}) {
    EXPECT_LT(DirectoryBytes(dir), value.size() / 3) << dir;
  }
}

TEST(Compression, SmallValuesShrinkTogetherOnTheWireAndOnDisk) {
  constexpr size_t kRawBytes = size_t{4000} * 1000;
  Deployment deployment;
  RootHost& root = deployment.root();
  Forwarder log_link(root.port());
  Forwarder snapshot_link(root.port());
  ReplicaHost& by_log = deployment.AddReplica({.upstreams = {log_link.address()}});
  Batch batch;
  for (int i = 0; i < 4000; ++i) batch.Put(Key("k", i), Text(1000, i));
  Must(root->Write(batch));
  deployment.CatchUp(*by_log);
  ReplicaHost& by_snapshot = deployment.AddReplica({.upstreams = {snapshot_link.address()}});
  ASSERT_OK(by_snapshot->Compact());

  EXPECT_EQ(root.stats().encodes, 0U);
  EXPECT_LT(log_link.bytes_from_target(), kRawBytes / 4);
  EXPECT_LT(snapshot_link.bytes_from_target(), kRawBytes / 4);
  EXPECT_LT(DirectoryBytes(by_snapshot.options.dir), kRawBytes / 3);
}

TEST(Compression, DecodingIsBoundedByTheRecordedLength) {
  const TempDir temp;
  const auto store = Must(Store::Open({.dir = temp.path()}));
  Put(*store, "k", Text(kMiB, 1));
  const StoredEntry good = Stored(*store, "k");
  EXPECT_EQ(Must(Decode(good)), (Entry{Text(kMiB, 1), 1}));
  const std::pair<const char*, void (*)(StoredEntry&)> damages[] = {
      {"shorter length", [](StoredEntry& e) { --e.length; }},
      {"longer length", [](StoredEntry& e) { ++e.length; }},
      {"length beyond any value", [](StoredEntry& e) { e.length = UINT32_MAX; }},
      {"cut frame", [](StoredEntry& e) { e.bytes.pop_back(); }},
      {"no frame", [](StoredEntry& e) { e.bytes = "plain"; }},
      {"called raw", [](StoredEntry& e) { e.encoding = Encoding::kRaw; }},
      {"unknown encoding", [](StoredEntry& e) { e.encoding = Encoding{7}; }},
  };
  for (const auto& [name, damage] : damages) {
    StoredEntry damaged = good;
    damage(damaged);
    EXPECT_THAT(Decode(damaged), StatusIs(kDataLoss)) << name;
  }
}

}  // namespace
}  // namespace qs::test
