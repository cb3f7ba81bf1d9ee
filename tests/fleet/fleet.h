// What the fleet's tests share.
#pragma once

#include <set>
#include <string>

#include "tests/support/data.h"
#include "tests/support/deployment.h"

namespace qs::test {

// Small enough for many nodes in one process.
inline NodeOptions SmallNode(std::string name = "") {
  return {.hot_table_bytes = 0, .name = std::move(name)};
}

// A proxy that starts without values, so that each first read is a miss.
inline ProxyOptions ColdProxy() {
  return {.cache = {.soft_limit_bytes = 8 << 20,
                    .hard_limit_bytes = 16 << 20,
                    .window = absl::ZeroDuration()},
          .node = SmallNode()};
}

inline std::set<std::string> KnownReplicas(const ProxyHost& proxy) {
  std::set<std::string> addresses;
  for (const ReplicaHealth& replica : proxy.stats().replicas) addresses.insert(replica.address);
  return addresses;
}

// Writes the keys Key("k", 0) and on, each with the value Text(100, its number).
inline void Fill(Writer& writer, int count) {
  Batch batch;
  for (int i = 0; i < count; ++i) batch.Put(Key("k", i), Text(100, i));
  Must(writer.Write(batch));
}

inline bool ReadsRight(Reader& reader, int number, const ReadOptions& options = {}) {
  const Result read = reader.Get(Key("k", number), options);
  EXPECT_TRUE(read.ok()) << read.status();
  return read.ok() && read->has_value() && (*read)->value == Text(100, number);
}

}  // namespace qs::test
