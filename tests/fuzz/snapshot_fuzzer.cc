// The input is what a new node gets from its parent: a byte that is odd if the node is a proxy,
// then frames, each after its length.
#include <memory>

#include "lib/api/open.h"
#include "lib/db/node_access.h"
#include "lib/replication/frame_applier.h"
#include "lib/util/coding.h"
#include "qs/v1/replication.pb.h"
#include "tests/fuzz/fuzzer.h"
#include "tests/internal/disk.h"
#include "tests/support/files.h"

namespace qs::internal {
namespace {

struct NewNode {
  explicit NewNode(bool proxy) {
    const NodeEnvironment environment{.env = disk.env()};
    const NodeOptions options{.hot_table_bytes = 0};
    if (proxy) {
      node = OpenProxy({.dir = dir.path(), .node = options}, environment).value();
    } else {
      node = OpenReplica({.dir = dir.path(), .node = options}, environment).value();
    }
  }

  test::TempDir dir;
  test::Disk disk;
  std::unique_ptr<Node> node;
};

void Feed(Core& core, ByteReader& reader) {
  FrameApplier applier(core, /*snapshot_requested=*/true);
  for (v1::Frame frame; !reader.empty();) {
    const std::string_view bytes = reader.Bytes();
    if (!frame.ParseFromArray(bytes.data(), static_cast<int>(bytes.size()))) return;
    if (!applier.Accept(frame).ok()) return;
  }
}

}  // namespace

void Fuzz(std::string_view input) {
  ByteReader reader(input);
  const bool proxy = reader.Fixed<uint8_t>() % 2 == 1;
  // Opening takes far longer than refusing, so a node is used until an input changes it. The
  // thread's objects are destroyed before RocksDB's static ones.
  thread_local std::unique_ptr<NewNode> unchanged[2];
  std::unique_ptr<NewNode>& slot = unchanged[proxy ? 1 : 0];
  if (slot == nullptr) slot = std::make_unique<NewNode>(proxy);
  Node& node = *slot->node;
  Core& core = *NodeAccess::CoreOf(node);

  const uint64_t changes = core.notifier().changes();
  Feed(core, reader);
  if (core.notifier().changes() == changes) {
    return Require(absl::IsUnavailable(node.Get("a").status()), "an unfinished copy is not served");
  }
  if (core.ready()) {
    const absl::StatusOr<Digest> digest = node.GetDigest();
    Require(digest.ok() && digest->keys == node.Stats()->keys, "what was accepted is whole");
  }
  slot.reset();
}

}  // namespace qs::internal
