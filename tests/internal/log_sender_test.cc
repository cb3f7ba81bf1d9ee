// Senders that are polled with no thread of their own, and the tail of the log that feeds them.
#include "lib/replication/log_sender.h"

#include <atomic>
#include <list>
#include <optional>
#include <string>
#include <vector>

#include "lib/storage/format.h"
#include "lib/util/coding.h"
#include "qs/v1/replication.pb.h"
#include "tests/internal/rig.h"

namespace qs::test {
namespace {

using ::absl::StatusCode;
using internal::LogSender;
using internal::LogTail;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using Polled = LogSender::Polled;

v1::FollowRequest After(Index index, uint32_t format = internal::kNewestFormat) {
  v1::FollowRequest request;
  request.set_after(index);
  request.set_format(format);
  return request;
}

// The far end of one stream.
struct Listener {
  Listener(internal::ReplicationSource& source, const v1::FollowRequest& request)
      : sender(source, request, [this] { ++wakes; }) {}

  // Polls until there is no frame, and notes the entries.
  absl::StatusOr<Polled> Drain(bool may_block) {
    for (v1::Frame frame;;) {
      absl::StatusOr<Polled> polled = sender.Poll(frame, may_block);
      if (!polled.ok() || *polled != Polled::kFrame) return polled;
      ++frames;
      copied |= frame.has_end();
      if (!frame.has_entries()) continue;
      const std::string chunk = Must(assembler.Add(frame.entries())).value_or("");
      for (internal::ByteReader reader(chunk); !reader.empty();) {
        entries.push_back(Must(internal::LogEntry::Decode(reader.Bytes())).index);
      }
    }
  }

  std::atomic<int> wakes = 0;
  int frames = 0;
  bool copied = false;
  std::vector<Index> entries;
  internal::ChunkAssembler assembler;
  LogSender sender;
};

class Sending : public Rig {
 protected:
  Store& root_ = OpenRoot();
  LogTail& tail_ = CoreOf(root_).log_tail();
  internal::SnapshotLimiter limiter_{4, UINT64_MAX};
  internal::ReplicationSource source_{CoreOf(root_).shared_from_this(), limiter_};
};

TEST_F(Sending, FollowersInStepShareOneEncodingFromMemory) {
  std::list<Listener> listeners;
  for (int i = 0; i < 100; ++i) Must(listeners.emplace_back(source_, After(0)).Drain(false));
  for (int i = 0; i < 3; ++i) {
    const int wakes = listeners.back().wakes;
    Put(root_, "k", "v");
    EXPECT_GT(listeners.back().wakes, wakes);
    for (Listener& listener : listeners) EXPECT_EQ(Must(listener.Drain(false)), Polled::kNothing);
  }
  for (const Listener& listener : listeners) EXPECT_THAT(listener.entries, ElementsAre(1, 2, 3));
  EXPECT_EQ(Must(root_.Stats()).entries_encoded, 3);
}

TEST_F(Sending, WakerMayPollOnTheCommittingThread) {
  internal::Mutex mu;
  LogSender* polled = nullptr;
  int frames_with_entries = 0;
  const auto poll = [&] {
    internal::MutexLock lock(mu);
    for (v1::Frame frame;
         polled != nullptr && Must(polled->Poll(frame, false)) == Polled::kFrame;) {
      frames_with_entries += frame.has_entries() ? 1 : 0;
    }
  };
  LogSender sender(source_, After(0), poll);
  {
    internal::MutexLock lock(mu);
    polled = &sender;
  }
  Put(root_, "k", "v");
  internal::MutexLock lock(mu);
  EXPECT_EQ(frames_with_entries, 1);
  polled = nullptr;
}

TEST_F(Sending, FollowerThatIsBehindNeedsTheDiskAndThenRejoinsTheTail) {
  Put(root_, "k", "1");
  Listener listener(source_, After(0));
  Put(root_, "k", "2");
  EXPECT_EQ(Must(listener.Drain(false)), Polled::kNeedsDisk);
  EXPECT_THAT(listener.entries, IsEmpty());
  EXPECT_EQ(Must(listener.Drain(true)), Polled::kNothing);
  Put(root_, "k", "3");
  EXPECT_EQ(Must(listener.Drain(false)), Polled::kNothing);
  EXPECT_THAT(listener.entries, ElementsAre(1, 2, 3));
}

TEST_F(Sending, TailIsBoundedKeepsNoLargeBatchAndIsEmptyWhileNobodyListens) {
  Put(root_, "k", "v");
  EXPECT_EQ(tail_.bytes(), 0);
  std::optional<Listener> listener(std::in_place, source_, After(1));
  for (int i = 0; i < 12; ++i) Put(root_, "k", RandomBytes(LogTail::kMaxEntryBytes / 2, i));
  EXPECT_GT(tail_.bytes(), LogTail::kMaxBytes / 2);
  EXPECT_LE(tail_.bytes(), LogTail::kMaxBytes);
  Put(root_, "k", RandomBytes(LogTail::kMaxEntryBytes, 0));
  EXPECT_EQ(tail_.bytes(), 0);
  Put(root_, "k", "v");
  Must(listener->Drain(true));
  EXPECT_EQ(listener->entries.size(), 14);
  EXPECT_GT(tail_.bytes(), 0);
  listener.reset();
  EXPECT_EQ(tail_.bytes(), 0);
}

TEST_F(Sending, OneHeartbeatWakesAllFollowers) {
  std::list<Listener> listeners;
  for (int i = 0; i < 100; ++i) Must(listeners.emplace_back(source_, After(0)).Drain(false));
  Listener& last = listeners.back();
  const int frames = last.frames;
  ASSERT_TRUE(Eventually([&, wakes = last.wakes.load()] { return last.wakes >= wakes + 2; }));
  for (const Listener& listener : listeners) {
    const uint64_t wakes = listener.wakes;
    EXPECT_GE(wakes, 2);
    EXPECT_LE(wakes, CoreOf(root_).notifier().heartbeats());
  }
  Must(last.Drain(false));
  EXPECT_GT(last.frames, frames);
}

TEST_F(Sending, PacedSnapshotIsSentWhenTheWakerSaysSo) {
  for (int i = 0; i < 3; ++i) Put(root_, Key("k", i), RandomBytes(20'000, i));
  internal::SnapshotLimiter slow(1, 200'000);
  internal::ReplicationSource source(CoreOf(root_).shared_from_this(), slow);
  v1::FollowRequest request = After(0);
  request.set_snapshot(true);
  Listener listener(source, request);
  EXPECT_EQ(Must(listener.Drain(false)), Polled::kNeedsDisk);
  for (int seen = 0; Must(listener.Drain(true)) == Polled::kNothing && !listener.copied;) {
    ASSERT_TRUE(Eventually([&] { return listener.wakes != seen; }));
    seen = listener.wakes;
  }
  EXPECT_TRUE(listener.copied);
}

TEST_F(Sending, CancelAndCloseWakeASenderAndEndItsStream) {
  Listener cancelled(source_, After(0));
  cancelled.sender.Cancel();
  EXPECT_GT(cancelled.wakes, 0);
  EXPECT_THAT(cancelled.Drain(false), StatusIs(StatusCode::kUnavailable));
  Listener closed(source_, After(0));
  root_.Close();
  EXPECT_GT(closed.wakes, 0);
  EXPECT_THAT(closed.Drain(false), StatusIs(StatusCode::kCancelled));
}

// A follower of format 1 leaves the field out of its request.
using OlderFollower = Sending;

auto AsksForAnUpgrade() {
  return StatusIs(StatusCode::kFailedPrecondition, HasSubstr("upgrade this node"));
}

TEST_F(OlderFollower, GetsEveryEntryBeforeTheFirstThatItCannotRead) {
  for (const Batch& newer :
       {Batch().Put("k", "v").SetMessage("why"), Batch().Put("k", "v", absl::Hours(1))}) {
    const Index start = root_.index();
    std::optional<Listener> from_memory(std::in_place, source_, After(start, 0));
    Put(root_, "k", "v");
    Must(root_.Write(newer));
    Put(root_, "k", "v");
    EXPECT_THAT(from_memory->Drain(false), AsksForAnUpgrade());
    EXPECT_THAT(from_memory->entries, ElementsAre(start + 1));
    from_memory.reset();

    Listener from_disk(source_, After(start, 0));
    EXPECT_THAT(from_disk.Drain(true), AsksForAnUpgrade());
    EXPECT_THAT(from_disk.entries, ElementsAre(start + 1));
    Listener upgraded(source_, After(start + 1));
    Must(upgraded.Drain(true));
    EXPECT_THAT(upgraded.entries, ElementsAre(start + 2, start + 3));
  }
}

TEST_F(OlderFollower, GetsASnapshotOnlyIfItCanReadEveryRecord) {
  v1::FollowRequest request;
  request.set_snapshot(true);
  Must(root_.Write(Batch().Put("k", "v", absl::Hours(1))));
  Listener refused(source_, request);
  EXPECT_THAT(refused.Drain(true), AsksForAnUpgrade());
  EXPECT_EQ(refused.frames, 0);

  Put(root_, "k", "for good");
  Listener served(source_, request);
  Must(served.Drain(true));
  EXPECT_TRUE(served.copied);
}

TEST_F(OlderFollower, IsNotToldToResyncOnceItsEntryIsTrimmed) {
  Must(root_.Write(Batch().Put("k", "v").SetMessage("why")));
  Must(DatabaseOf(root_)->RaiseWatermarks({.log_trimmed = 1}));
  EXPECT_THAT(Listener(source_, After(0, 0)).Drain(true), AsksForAnUpgrade());
  EXPECT_THAT(Listener(source_, After(0)).Drain(true), StatusIs(StatusCode::kOutOfRange));
}

TEST_F(OlderFollower, SaysSoKeepsServingAndNeedsNoResyncAfterwards) {
  Put(root_, "k", "1");
  Replica& replica = OpenReplica();
  // As a parent of a later format would answer.
  host("replica").EditFrames([](const v1::FollowRequest& request, v1::Frame& frame) {
    EXPECT_EQ(request.format(), internal::kNewestFormat);
    EXPECT_FALSE(request.snapshot() && frame.has_begin());
    return frame.has_entries() ? absl::FailedPreconditionError("upgrade this node")
                               : absl::OkStatus();
  });
  Put(root_, "k", "2");
  EXPECT_TRUE(Eventually([&] {
    return Must(replica.Stats()).upstream_error.find("upgrade this node") != std::string::npos;
  }));
  EXPECT_THAT(replica.Get("k"), Holds("1", 1));
  EXPECT_FALSE(replica.position().damaged);
  host("replica").EditFrames(nullptr);
  Reach(replica, 2);
  EXPECT_EQ(Must(replica.Stats()).snapshots_loaded, 1);  // Its first.
}

}  // namespace
}  // namespace qs::test
