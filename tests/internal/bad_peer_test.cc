// A follower whose frames or fetch replies are damaged keeps its data, says why, and recovers.
#include <filesystem>
#include <string>

#include "qs/v1/replication.pb.h"
#include "tests/internal/rig.h"

namespace qs::test {
namespace {

using ::absl::StatusCode;
using ::testing::HasSubstr;
using v1::Frame;

struct Damage {
  const char* name;
  Frame::BodyCase victim;  // Damage to a snapshot's frames also forces a resync.
  void (*apply)(Frame&);
  const char* complaint;
};
void PrintTo(const Damage& damage, std::ostream* out) { *out << damage.name; }

std::string& Log(Frame& frame) { return *frame.mutable_entries()->mutable_data(); }
std::string& Records(Frame& frame) { return *frame.mutable_records()->mutable_data(); }
// The chunks here are too small to be compressed, and each entry's length takes one byte.
size_t FirstEntryBytes(Frame& frame) { return 1 + Log(frame)[0]; }

constexpr Damage kDamages[] = {
    {"ShortEntry", Frame::kEntries, [](Frame& f) { Log(f).pop_back(); }, "damaged log entry"},
    {"BytesAfterEntries", Frame::kEntries, [](Frame& f) { Log(f) += "x"; }, "damaged log entry"},
    {"SkippedEntry", Frame::kEntries, [](Frame& f) { Log(f).erase(0, FirstEntryBytes(f)); },
     "entry 3 does not follow"},
    {"RepeatedEntry", Frame::kEntries,
     [](Frame& f) { Log(f).insert(0, Log(f).substr(0, FirstEntryBytes(f))); },
     "entry 2 does not follow"},
    {"NotZstd", Frame::kEntries, [](Frame& f) { f.mutable_entries()->set_decompressed_bytes(100); },
     "not a zstd frame"},
    {"HugeChunk", Frame::kEntries,
     [](Frame& f) { f.mutable_entries()->set_decompressed_bytes(uint64_t{1} << 40); },
     "larger than any batch"},
    {"ShortLineage", Frame::kEntries, [](Frame& f) { f.set_lineage("short"); },
     "damaged list of epochs"},
    {"NegativeAge", Frame::kEntries, [](Frame& f) { f.set_age_micros(-3'600'000'000); },
     "negative age"},
    {"UnaskedSnapshot", Frame::kEntries, [](Frame& f) { f.mutable_begin()->set_index(3); },
     "out of turn"},
    {"UnaskedRecords", Frame::kEntries, [](Frame& f) { f.mutable_records(); }, "out of turn"},
    {"UnaskedEnd", Frame::kEntries, [](Frame& f) { f.mutable_end(); }, "out of turn"},

    {"NoLineage", Frame::kBegin, [](Frame& f) { f.clear_lineage(); }, "names no database"},
    {"NoBegin", Frame::kBegin, [](Frame& f) { f.clear_begin(); }, "out of turn"},
    {"WrongCount", Frame::kBegin, [](Frame& f) { f.mutable_begin()->set_keys(9); },
     "count and digest"},
    {"RecordBeyondSnapshot", Frame::kBegin,
     [](Frame& f) {
       f.mutable_begin()->set_index(2);
       f.mutable_begin()->clear_spans();
     },
     "record of \"b\" is damaged"},
    {"SpanBeyondSnapshot", Frame::kBegin,
     [](Frame& f) { f.mutable_begin()->add_spans()->set_index(9); }, "damaged snapshot header"},
    {"NoRecords", Frame::kRecords, [](Frame& f) { f.clear_records(); }, "count and digest"},
    {"ShortRecords", Frame::kRecords, [](Frame& f) { Records(f).pop_back(); }, "damaged list"},
    {"RepeatedRecords", Frame::kRecords, [](Frame& f) { Records(f) += Records(f); },
     "damaged list"},
    {"UnfinishedChunk", Frame::kRecords, [](Frame& f) { f.mutable_records()->set_more(true); },
     "count and digest"},
    {"FlippedValue", Frame::kRecords, [](Frame& f) { Records(f).back() ^= 1; },
     "record of \"b\" is damaged"},
    {"FlippedKey", Frame::kRecords, [](Frame& f) { Records(f)[1] = 'A'; }, "count and digest"},
    {"SecondBegin", Frame::kRecords, [](Frame& f) { f.mutable_begin()->set_index(3); },
     "out of turn"},
    {"EntriesInSnapshot", Frame::kRecords, [](Frame& f) { f.mutable_entries(); }, "out of turn"},
    {"WrongDigest", Frame::kEnd, [](Frame& f) { f.mutable_end()->set_digest(1); },
     "count and digest"},
};

class DamagedFrame : public Rig, public ::testing::WithParamInterface<Damage> {
 protected:
  int DataDirectories(const std::string& name) const {
    int count = 0;
    for (const auto& entry : std::filesystem::directory_iterator(dir(name))) {
      count += entry.is_directory() ? 1 : 0;
    }
    return count;
  }
};

TEST_P(DamagedFrame, ChangesNothingAndTheFollowerRecovers) {
  Store& root = OpenRoot();
  Put(root, "a", "1");
  const std::map<std::string, Node*> followers = {{"replica", &OpenReplica()},
                                                  {"proxy", &OpenProxy()}};
  for (const auto& [name, node] : followers) network_.SetHold(name, 1);
  Put(root, "a", "2");
  Put(root, "b", "3");

  for (const auto& [name, node] : followers) {
    SCOPED_TRACE(name);
    host(name).EditFrames(
        [damage = GetParam()](const v1::FollowRequest& /*request*/, Frame& frame) {
          if (damage.victim != Frame::kEntries && frame.has_entries()) {
            return absl::OutOfRangeError("ask for a snapshot");
          }
          if (frame.body_case() == damage.victim) damage.apply(frame);
          return absl::OkStatus();
        });
    network_.SetHold(name, 3);
    ASSERT_TRUE(host(name).Logs(GetParam().complaint));
    EXPECT_EQ(node->index(), 1);
    EXPECT_THAT(node->Get("a"), Holds("1", 1));
    EXPECT_THAT(node->Get("b"), IsAbsent());

    host(name).EditFrames(nullptr);
    Reach(*node, 3);
    EXPECT_EQ(Must(node->GetDigest()), Must(root.GetDigest()));
    EXPECT_TRUE(Eventually([&, name = name] { return DataDirectories(name) == 1; }));
  }
}

INSTANTIATE_TEST_SUITE_P(Each, DamagedFrame, ::testing::ValuesIn(kDamages),
                         ::testing::PrintToStringParamName());

struct Lie {
  const char* name;
  void (*apply)(v1::FetchReply&);
  StatusCode code;
  const char* complaint;
};
void PrintTo(const Lie& lie, std::ostream* out) { *out << lie.name; }

constexpr Lie kLies[] = {
    {"OtherBytes", [](v1::FetchReply& r) { r.mutable_values(0)->set_data("other"); },
     StatusCode::kDataLoss, "checksum"},
    {"ShortValue", [](v1::FetchReply& r) { r.mutable_values(0)->mutable_data()->pop_back(); },
     StatusCode::kDataLoss, "checksum"},
    {"EmptyValue", [](v1::FetchReply& r) { r.mutable_values(0)->set_data(""); },
     StatusCode::kDataLoss, "checksum"},
    {"NoValues", [](v1::FetchReply& r) { r.clear_values(); }, StatusCode::kDataLoss,
     "wrong number"},
    {"ExtraValue", [](v1::FetchReply& r) { r.add_values(); }, StatusCode::kDataLoss,
     "wrong number"},
    {"Lacking", [](v1::FetchReply& r) { r.mutable_values(0)->clear_data(); },
     StatusCode::kOutOfRange, "no longer has"},
};

class WrongReply : public Rig, public ::testing::WithParamInterface<Lie> {};

TEST_P(WrongReply, IsAnErrorAndIsNotStored) {
  Put(OpenRoot(), "k", "value");
  Proxy& proxy = OpenProxy();
  EvictAll(proxy);
  host("proxy").EditReplies([lie = GetParam()](const std::string& /*replica*/,
                                               v1::FetchReply& reply) { lie.apply(reply); });
  EXPECT_THAT(proxy.Get("k", kPatient), StatusIs(GetParam().code, HasSubstr(GetParam().complaint)));
  host("proxy").EditReplies(nullptr);
  StoreFetched(proxy);
  EXPECT_THAT(proxy.Get("k", kPatient), Holds("value", 1));
}

TEST_P(WrongReply, IsMadeGoodByAnotherReplica) {
  Put(OpenRoot(), "k", "value");
  OpenReplica();
  Proxy& proxy = OpenProxy({.upstreams = {"root", "replica"}});
  EvictAll(proxy);
  host("proxy").EditReplies([lie = GetParam(), liar = std::string()](
                                const std::string& replica, v1::FetchReply& reply) mutable {
    if (liar.empty()) liar = replica;  // Whichever answers first.
    if (replica == liar) lie.apply(reply);
  });
  EXPECT_THAT(proxy.Get("k", kPatient), Holds("value", 1));
}

INSTANTIATE_TEST_SUITE_P(Each, WrongReply, ::testing::ValuesIn(kLies),
                         ::testing::PrintToStringParamName());

using SlowPeer = Rig;

TEST_F(SlowPeer, RequestThatCameLateAgesTheViewOnlyUntilAProbe) {
  static constexpr absl::Duration kLate = absl::Seconds(2);
  OpenRoot();
  host("replica").EditFrames([](const v1::FollowRequest& /*request*/, Frame& frame) {
    frame.set_requested_micros(frame.requested_micros() + absl::ToInt64Microseconds(kLate));
    frame.set_elapsed_micros(frame.elapsed_micros() - absl::ToInt64Microseconds(kLate));
    return absl::OkStatus();
  });
  Replica& replica = OpenReplica();
  EXPECT_EQ(replica.position().age, kLate);
  clock_.Advance(2 * kLate);
  EXPECT_TRUE(Eventually([&] { return replica.position().age == absl::ZeroDuration(); }));
}

}  // namespace
}  // namespace qs::test
