// What only an open node can read: a parent's stream, its hint files, and a client's write.
#include <climits>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "lib/api/open.h"
#include "lib/db/node_access.h"
#include "lib/db/retention.h"
#include "lib/db/saved_filter.h"
#include "lib/db/table_loader.h"
#include "lib/discovery/address_book.h"
#include "lib/proxy/recency_tracker.h"
#include "lib/replication/frame_applier.h"
#include "lib/replication/last_parent.h"
#include "lib/replication/log_sender.h"
#include "lib/rpc/messages.h"
#include "lib/storage/format.h"
#include "lib/util/coding.h"
#include "lib/util/hash.h"
#include "qs/v1/replication.pb.h"
#include "tests/fuzz/fuzzer.h"
#include "tests/internal/disk.h"
#include "tests/support/data.h"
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

// The input is what a new node gets from its parent, as does a backup of a server: a byte that is
// odd if the node is a proxy, then frames, each after its length.
void FuzzSnapshot(std::string_view input) {
  ByteReader reader(input);
  const bool proxy = reader.Fixed<uint8_t>() % 2 == 1;
  // Opening takes far longer than refusing, so a node is used until an input changes it.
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

struct Root {
  Core& core() const { return *NodeAccess::CoreOf(*store); }

  test::TempDir dir;
  test::Disk disk;
  std::unique_ptr<Store> store = OpenStore({.dir = dir.path()}, {.env = disk.env()}).value();
};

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

Seeds SnapshotSeeds() {
  const Root root;
  const Batch batches[] = {
      Batch(),
      Batch().Put("a", "1").Put(std::string("a\0", 2), "").Put("gone", "2"),
      Batch().Delete("gone").Put("zstd", test::Text(5000, 1)),
      Batch().Put("text", test::Text(1000, 2)),  // Makes the chunks compress.
      Batch().Put("lease", "3", absl::Hours(1)).SetAuthor("ci").SetMessage("why"),
  };
  Seeds seeds;
  for (const Batch& batch : batches) {
    Require(root.store->Write(batch).ok(), "the root takes the write");
    for (const bool proxy : {false, true}) seeds.push_back(Stream(*root.store, proxy));
  }
  return seeds;
}

// Hints name the node's history, so the seeds and the inputs must use one node.
const Root& HintedRoot() {
  thread_local const Root root;
  if (root.store->index() == 0) test::Put(*root.store, "a", "1");
  return root;
}

void LoadPeers(const Core& core, const Directory& directory, std::string_view hint) {
  const std::string name = "resolver://peers";
  const std::string path = fmt::format("{}/peers-{:016x}.hint", directory.path(), Hash(name));
  Require(directory.SaveHint(path, hint).ok(), "a hint can be saved");
  const auto fail = [](std::string_view /*name*/) { return absl::UnavailableError("down"); };
  // The book only lists the addresses, and connects to none.
  const auto book = AddressBook::Open({name}, {.resolver = fail}).value();
  book->Start(&core, absl::OkStatus);
  Require(book->listings().size() <= hint.size() / 3, "each peer comes from the hint");
}

// The input is tried as a hint's file. It is also split into pieces, each after its length, which
// get their checksums and are tried as each kind of hint.
void FuzzHints(std::string_view input) {
  const Root& root = HintedRoot();
  const std::shared_ptr<Database> database = root.core().db().Current().value();
  const Directory& directory = database->directory();
  Require(directory.LoadHint(FileWith(input)).value_or("").size() <= input.size(),
          "a hint comes from its file");

  std::string contents;
  for (const std::string& path :
       {database->HintPath("filter"), database->HintPath("hot"), directory.path() + "/parent.hint",
        directory.path() + "/retention.hint"}) {
    ByteReader pieces(input);
    contents.clear();
    const auto next = [&] {
      std::string piece(pieces.Bytes());
      contents += piece;
      return piece;
    };
    Require(directory.SaveHintInPieces(path, next).ok() && directory.LoadHint(path) == contents,
            "a hint survives saving");
  }
  if (const auto saved = SavedFilter::Load(*database, root.core().cache())) {
    Require(saved->contents.filter->bits() <= 8 * input.size(), "a filter comes from its file");
  }
  Require(TableLoader(root.core()).LoadHotKeys().ok() && root.store->Get("a").value()->value == "1",
          "no list of hot keys does harm");
  if (const std::optional<Endpoint> parent = RecallParent(directory)) {
    RememberParent(root.core(), *parent);
    Require(RecallParent(directory) == parent, "a parent survives saving");
  }
  if (const std::optional<RetentionOptions> retention = RecallRetention(directory)) {
    RememberRetention(directory, *retention);
    Require(RecallRetention(directory).value().history == retention->history,
            "a retention survives saving");
  }
  LoadPeers(root.core(), directory, contents);

  const std::unique_ptr<RecencyTracker> tracker = RecencyTracker::Create(64).value();
  tracker->Load(contents);
  Require(tracker->Save(/*most=*/4).size() <= 5 * sizeof(uint64_t), "a tracker keeps to its limit");
}

Seeds HintSeeds() {
  const auto pieces = [](std::initializer_list<std::string> parts) {
    std::string joined;
    for (const std::string& part : parts) PutBytes(joined, part);
    return joined;
  };
  const Root& root = HintedRoot();
  const std::shared_ptr<Database> database = root.core().db().Current().value();
  std::string filter_header = Varints({1});
  PutFixed(filter_header, database->lineage()->EpochAt(1));
  const std::string file = root.dir / "seed.hint";
  Require(database->directory().SaveHint(file, "contents").ok(), "a hint can be saved");
  return {test::ReadFile(file),
          pieces({filter_header + Varints({1, 256}), std::string(32, '\xff')}),
          pieces({Varints({uint64_t{1} << 50}), pieces({"a", "absent"})}),
          pieces({pieces({"unix:parent", "name"})}),
          pieces({pieces({"unix:peer"}) + '\1' + pieces({"name"})}),
          pieces({Varints({1, 2, 3, 4, 5})}),
          pieces({test::RandomBytes(80, 1)})};
}

// Protobuf parses the message. What the root then packs must be a valid list of mutations.
void FuzzWrite(std::string_view input) {
  v1::WriteRequest message;
  if (!message.ParseFromArray(input.data(), static_cast<int>(input.size()))) return;
  PreparedBatch batch({});
  if (const absl::Status added = FromMessage(message, batch); !added.ok()) {
    return Require(absl::IsInvalidArgument(added), "a bad write is InvalidArgument");
  }
  batch.Sort();
  std::string encoded;
  for (size_t i = 0; i < batch.mutations(); ++i) {
    AppendMutation(encoded, batch.mutation(i, /*index=*/7, /*unix_micros=*/1'800'000'000'000'000));
  }
  Require(MutationList::Decode(encoded, /*index=*/7).ok(), "followers can read what a root takes");
}

Seeds WriteSeeds() {
  Seeds seeds;
  for (const Batch& batch :
       {Batch().Put("a", "1").Put("a", "").Delete("b").RequireIndex("a", 3).SetMessage("why"),
        Batch().Put("p/a", "1", absl::Hours(1)).DeletePrefix("p/").RequireUnchanged("p/", 3),
        Batch().Put("lease", "1", absl::Hours(1)).Put("zstd", std::string(2000, 'z'))}) {
    ToMessages(batch, {}, [&](const v1::WriteRequest& message) {
      seeds.push_back(message.SerializeAsString());
      return true;
    });
  }
  return seeds;
}

const Fuzzers kFuzzers = {
    {"snapshot", FuzzSnapshot, SnapshotSeeds, /*repeatable=*/false},
    {"hints", FuzzHints, HintSeeds, /*repeatable=*/false},
    {"write", FuzzWrite, WriteSeeds},
};

}  // namespace
}  // namespace qs::internal
