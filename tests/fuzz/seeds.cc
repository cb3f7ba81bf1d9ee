// Usage: qs_fuzz_seeds DIR. Fills DIR/NAME for each fuzzer, with what a real root stores and sends
// or with files to import.
#include <climits>
#include <filesystem>
#include <iostream>
#include <string>

#include "lib/db/node_access.h"
#include "lib/replication/log_sender.h"
#include "lib/storage/format.h"
#include "lib/util/coding.h"
#include "qs/store.h"
#include "tests/support/data.h"
#include "tests/support/files.h"

namespace qs::internal {
namespace {

namespace fs = std::filesystem;

void Save(const fs::path& dir, const std::string& name, std::string_view seed) {
  fs::create_directories(dir);
  test::WriteFile(dir / ("seed-" + name), seed);
}

void SaveColumn(const fs::path& dir, const Database& database, Column column) {
  Engine::Iterator it = database.engine().NewIterator(column, nullptr, /*bulk=*/true);
  int count = 0;
  for (it.Seek(""); it.valid(); it.Next()) Save(dir, std::to_string(++count), it.value());
}

// A snapshot, then one more write.
std::string Stream(Store& root, bool proxy) {
  SnapshotLimiter limiter(INT_MAX, UINT64_MAX);
  ReplicationSource publisher(NodeAccess::CoreOf(root), limiter);
  v1::FollowRequest request;
  request.set_snapshot(true);
  request.set_format(kNewestFormat);
  if (proxy) {
    request.set_window_micros(absl::ToInt64Microseconds(absl::Hours(1)));
    request.set_window_bytes(40);  // Only some of the values.
  }
  BlockingLogSender feed(publisher, request);
  std::string stream(1, proxy ? 1 : 0);
  for (v1::Frame frame; !frame.has_entries();) {
    if (!feed.Next(frame, Deadline::Never()).value()) continue;
    PutBytes(stream, frame.SerializeAsString());
    if (frame.has_end()) test::Put(root, "counter", std::to_string(root.index()));
  }
  return stream;
}

void SaveImports(const fs::path& dir) {
  Save(dir, "jsonl", R"({"key":"a","value_base64":"MQ==","qs_expires":"2030-01-31T09:30:00Z"})");
  Save(dir, "csv", "title\nkey;value\n'qs:=a;\"1\n\"\"2\"\n");
  Save(dir, "list", "# a\nb.test ; c\n");
  Save(dir, "hosts", "0.0.0.0 a b # c\nfe80::1%lo0 d\n");
  Save(dir, "env", "export A=1 # b\nC=\"d\\n\ne\"\nF='g'\n");
  Save(dir, "json", R"({"a":{"b":[1.10,-0,null,{}]},"c":true})");
  Save(dir, "yaml", "a: &a {b: [1, ~]}\nc:\n  <<: [*a]\n  d: !!binary MQ==\ne: |\n  f\n");
  Save(dir, "consul", R"([{"key":"a","flags":1,"value":"MQ=="}])");
  Save(dir, "etcd", R"({"header":{"cluster_id":1},"kvs":[{"key":"YQ==","lease":1}],"count":1})");
  Save(dir, "time", "2030-01-31 09:30:00.5+01:00");
  Save(dir, "duration", "1d2h ago");
}

void SaveSeeds(const fs::path& dir) {
  Save(dir / "resp", "pipeline", "*2\r\n$3\r\nGET\r\n$1\r\na\r\n*0\r\nMGET a*[^b-d]\\? ax?\r\n");
  SaveImports(dir / "import");
  const test::TempDir scratch;
  const std::unique_ptr<Store> root = Store::Open({.dir = scratch.path()}).value();
  const Batch batches[] = {
      Batch(),
      Batch().Put("a", "1").Put(std::string("a\0", 2), "").Put("gone", "2"),
      Batch().Delete("gone").Put("zstd", test::Text(5000, 1)),
      Batch().Put("text", test::Text(1000, 2)),  // Makes the chunks compress.
      Batch().Put("lease", "3", absl::Hours(1)).SetAuthor("ci").SetMessage("why"),
  };
  for (const Batch& batch : batches) {
    const std::string index = std::to_string(root->Write(batch).value());
    Save(dir / "snapshot", "replica-" + index, Stream(*root, /*proxy=*/false));
    Save(dir / "snapshot", "proxy-" + index, Stream(*root, /*proxy=*/true));
  }
  const std::shared_ptr<Database> database = NodeAccess::CoreOf(*root)->db().Current().value();
  SaveColumn(dir / "record", *database, Column::kData);
  SaveColumn(dir / "log_entry", *database, Column::kLog);
}

}  // namespace
}  // namespace qs::internal

int main(int argc, char** argv) {
  if (argc != 2) {
    std::cerr << "usage: qs_fuzz_seeds DIR\n";
    return 2;
  }
  qs::internal::SaveSeeds(argv[1]);
}
