// Writes that nobody waits for, groups that mix kinds of batch, and the times of writes.
#include "lib/db/root_writer.h"

#include <future>

#include "lib/db/retention.h"
#include "lib/rpc/client/remote_node.h"
#include "lib/rpc/messages.h"
#include "qs/client.h"
#include "qs/recovery.h"
#include "qs/server.h"
#include "tests/internal/rig.h"

namespace qs::test {
namespace {

using enum absl::StatusCode;
using absl::Hours;
using absl::Seconds;
using internal::PreparedBatch;
using internal::RootWriter;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;

using Outcome = std::future<absl::StatusOr<Index>>;

class QueuedWrites : public Rig {
 protected:
  RootWriter::Done Expect() {
    const auto promise = std::make_shared<std::promise<absl::StatusOr<Index>>>();
    outcomes_.push_back(promise->get_future());
    return [promise](absl::StatusOr<Index> outcome) { promise->set_value(std::move(outcome)); };
  }
  void Queue(const Batch& batch, RootWriter::Awaited awaited = nullptr) {
    PreparedBatch prepared = writer_.NewBatch();
    Must(prepared.AddAll(batch));
    EXPECT_TRUE(writer_.WriteAsync(std::move(prepared), {}, Expect(), std::move(awaited)));
  }
  // For a write that only takes up room. Returns whether there was any.
  bool QueueUnawaited(PreparedBatch batch) {
    return writer_.WriteAsync(
        std::move(batch), {}, [](const auto&) {}, [] { return false; });
  }
  // Runs `queue` while write 1 is being synced, so that all it queues waits together.
  void BehindACommit(const std::function<void()>& queue) {
    host("root").disk.sync.Interrupt([&] { Put(root_, "first", ""); }, queue);
  }

  Store& root_ = OpenRoot();
  RootWriter& writer_ = *Must(RootWriter::Of(CoreOf(root_)));
  std::vector<Outcome> outcomes_;
};

TEST_F(QueuedWrites, ShareOneCommitInOrderAndAreRefusedOneByOne) {
  constexpr Index kWrites = 100;
  BehindACommit([&] {
    for (Index i = 0; i < kWrites; ++i) Queue(Batch().Put("k", std::to_string(i)));
    Queue(Batch().RequireAbsent("k"));
  });
  for (Index i = 0; i < kWrites; ++i) EXPECT_THAT(outcomes_[i].get(), IsOkAndHolds(i + 2));
  EXPECT_THAT(outcomes_.back().get(), StatusIs(kAborted));
  EXPECT_EQ(Must(root_.Stats()).commits, 2);
  EXPECT_THAT(root_.Get("k"), Holds("99"));
  EXPECT_TRUE(IsHot(root_, "k"));
}

TEST_F(QueuedWrites, MixWithWritersThatWait) {
  constexpr int kWrites = 300;
  std::vector<std::future<void>> writers(3);
  for (std::future<void>& writer : writers) {
    writer = std::async(std::launch::async, [&] {
      for (int i = 0; i < kWrites; ++i) Must(root_.Write(Batch()));
    });
  }
  for (int i = 0; i < kWrites; ++i) {
    Queue(Batch());
    if (i % 3 == 0) outcomes_.back().wait();
  }
  for (std::future<void>& writer : writers) writer.get();
  for (Outcome& outcome : outcomes_) EXPECT_OK(outcome.get());
  EXPECT_EQ(root_.index(), 4 * kWrites);
}

TEST_F(QueuedWrites, WithPrefixesSeeThoseQueuedBeforeThem) {
  BehindACommit([&] {
    Queue(Batch().Put("a/1", "v"));
    Queue(Batch().RequireUnchanged("a/", 1));
    Queue(Batch().Put("a/2", "v"));
    Queue(Batch().DeletePrefix("a/"));
    Queue(Batch().RequireAbsent("a/2").Put("a/3", "v"));
  });
  EXPECT_THAT(outcomes_[1].get(), StatusIs(kAborted, HasSubstr("write 2 changed \"a/1\"")));
  EXPECT_THAT(outcomes_[4].get(), IsOkAndHolds(5));
  EXPECT_EQ(Must(ScanAll(root_, {.prefix = "a/"})), (Contents{{"a/3", {"v", 5}}}));
}

TEST_F(QueuedWrites, AllHaveTheirAnswerOnceTheNodeHasClosed) {
  for (int i = 0; i < 50; ++i) {
    Queue(Batch().Put("k", std::to_string(i)));
    EXPECT_TRUE(writer_.RevertAsync(1, 1, {}, {}, Expect()));
  }
  root_.Close();
  Queue(Batch());
  EXPECT_TRUE(writer_.RevertAsync(1, 1, {}, {}, Expect()));
  for (Outcome& outcome : outcomes_) {
    ASSERT_EQ(outcome.wait_for(std::chrono::seconds(0)), std::future_status::ready);
  }
  EXPECT_THAT(outcomes_.back().get(), StatusIs(kCancelled));
}

TEST_F(QueuedWrites, AreSkippedOnceNobodyAwaitsThem) {
  BehindACommit([&] {
    Queue(Batch().Put("left", "v"), [] { return false; });
    Queue(Batch().Put("stayed", "v"), [] { return true; });
    EXPECT_TRUE(writer_.RevertAsync(1, 1, {}, {}, Expect(), [] { return false; }));
  });
  EXPECT_THAT(outcomes_[0].get(), StatusIs(kCancelled));
  EXPECT_THAT(outcomes_[1].get(), IsOkAndHolds(2));
  EXPECT_THAT(outcomes_[2].get(), StatusIs(kCancelled));
  EXPECT_THAT(root_.Get("left"), IsAbsent());
}

TEST_F(QueuedWrites, AreBoundedInBytes) {
  const std::string value(kMaxValueBytes, 'v');
  size_t queued = 0;
  BehindACommit([&] {
    for (bool room = true; room && queued < 100; queued += room) {
      PreparedBatch batch = writer_.NewBatch();
      Must(batch.Add("k", value));
      room = QueueUnawaited(std::move(batch));
    }
  });
  EXPECT_EQ(queued, RootWriter::kMaxQueuedBytes / kMaxValueBytes);
  EXPECT_TRUE(Eventually([&] { return QueueUnawaited(writer_.NewBatch()); }));
}

TEST_F(QueuedWrites, BeyondTheirNumberAreRefusedByAServerAsFull) {
  const TempDir dir;
  const auto server = Must(Server::Start({.listen = "unix:" + dir / "socket"}, root_));
  const auto client = Must(Client::Connect({.address = server->address()}));
  absl::Status refusal;
  BehindACommit([&] {
    for (size_t i = 0; i < RootWriter::kMaxQueuedWrites; ++i) {
      ASSERT_TRUE(QueueUnawaited(writer_.NewBatch()));
    }
    refusal = client->Write(Batch().Put("k", "v")).status();
  });
  EXPECT_THAT(refusal, StatusIs(kResourceExhausted, HasSubstr("nothing was written")));
  EXPECT_TRUE(internal::IsServerFull(refusal));
  uint64_t over_limit = 0;
  for (const MethodStats& method : server->CallStats()) over_limit += method.over_limit;
  EXPECT_EQ(over_limit, 1U);
  EXPECT_TRUE(Eventually([&] { return client->Write(Batch().Put("k", "v")).ok(); }));
  EXPECT_EQ(root_.index(), 2U);
}

TEST_F(QueuedWrites, HoldALimitedNumberOfPrefixConditions) {
  Batch batch;
  for (size_t i = 0; i < kMaxPrefixConditions; ++i) batch.RequireUnchanged(std::to_string(i), 0);
  PreparedBatch prepared = writer_.NewBatch();
  ASSERT_OK(prepared.AddAll(batch));
  EXPECT_THAT(prepared.RequireUnchanged("more", 0), StatusIs(kInvalidArgument));
  EXPECT_THAT(batch.RequireUnchanged("more", 0).Validate(),
              StatusIs(kInvalidArgument, HasSubstr("more than 64 conditions")));
}

TEST_F(QueuedWrites, IncludeReverts) {
  Put(root_, "k", "1");
  ASSERT_TRUE(writer_.RevertAsync(1, 1, {}, {.message = "oops", .author = "ann"}, Expect()));
  EXPECT_THAT(outcomes_[0].get(), IsOkAndHolds(2));
  EXPECT_THAT(root_.Get("k"), IsAbsent());
  EXPECT_EQ(Must(root_.ListWrites({.author = "ann"})).writes.at(0).message, "oops");
}

TEST_F(QueuedWrites, ArriveWholeThroughSeveralMessagesAndTakeTheGrantsName) {
  Put(root_, "a/old", "v");
  Batch batch;
  batch.SetAuthor("forged").SetMessage("why").RequireUnchanged("a/", 1).Put("a/undone", "v");
  batch.Put("a/undone too", RandomBytes(size_t{1} << 20, 1)).DeletePrefix("a/");
  batch.Put("a/new", "v", Hours(1));
  PreparedBatch prepared = writer_.NewBatch();
  std::vector<bool> more;
  internal::ToMessages(batch, {}, [&](const v1::WriteRequest& message) {
    more.push_back(message.more());
    return internal::FromMessage(message, prepared).ok();
  });
  EXPECT_THAT(more, ElementsAre(true, false));
  EXPECT_THAT(prepared.Authorize({"ci", {"a/n", "a/u"}}), StatusIs(kPermissionDenied));
  Must(prepared.Authorize({"ci", {"b/", "a/"}}));
  Must(writer_.Write(std::move(prepared), {}));
  EXPECT_THAT(Must(root_.ListWrites({.limit = 1})).writes,
              ElementsAre(WriteRecord{2, clock_.Wall(), "ci", "why", 1, 1, {"a/new", "a/old"}}));
  EXPECT_EQ(Must(root_.GetExpiry("a/new")), clock_.Wall() + Hours(1));
}

TEST_F(QueuedWrites, AreRefusedForOperationsThatMakeNoSense) {
  const auto parse = [&](bool put, int64_t ttl_micros, bool prefix) {
    v1::WriteRequest message;
    v1::WriteRequest::Operation& operation = *message.add_operations();
    operation.set_key("k");
    if (put) operation.set_value("v");
    operation.set_ttl_micros(ttl_micros);
    operation.set_prefix(prefix);
    PreparedBatch prepared = writer_.NewBatch();
    return internal::FromMessage(message, prepared);
  };
  EXPECT_OK(parse(true, INT64_MAX, false));
  EXPECT_THAT(parse(true, -1, false), StatusIs(kInvalidArgument));
  EXPECT_THAT(parse(true, 0, true), StatusIs(kInvalidArgument));
  EXPECT_THAT(parse(false, 1, false), StatusIs(kInvalidArgument));
}

using WriteTimes = Rig;

std::vector<Index> Indexes(Reader& reader, const WriteQuery& query) {
  std::vector<Index> indexes;
  for (const WriteRecord& write : Must(reader.ListWrites(query)).writes) {
    indexes.push_back(write.index);
  }
  return indexes;
}

TEST_F(WriteTimes, StayInOrderWhenTheClockGoesBackALittle) {
  Store& root = OpenRoot();
  const absl::Time start = clock_.Wall();
  Put(root, "k", "1");
  clock_.JumpWall(-Seconds(2));
  Put(root, "k", "2");
  EXPECT_THAT(Indexes(root, {.since = start, .until = start}), ElementsAre(2, 1));
}

TEST_F(WriteTimes, AreFoundOnBothSidesOfALargeStepOnEveryNode) {
  OpenRoot();
  Replica& replica = OpenReplica();
  const absl::Time start = clock_.Wall();
  Store* root = nullptr;
  std::vector<absl::Time> times = {absl::InfinitePast()};
  for (const int minute : {0, 10, 20, 30, 40, 50, 15, 25, 5, 6, 35}) {
    // A step is noticed across a restart too.
    if (root == nullptr || minute == 5) root = &OpenRoot();
    times.push_back(start + absl::Minutes(minute));
    clock_.JumpWall(times.back() - clock_.Wall());
    Put(*root, "k", std::to_string(minute));
  }
  Reach(replica, root->index());
  Must(root->Compact());
  for (int from = -5; from <= 55; from += 5) {
    const WriteQuery query{.since = start + absl::Minutes(from),
                           .until = start + absl::Minutes(from + 12)};
    std::vector<Index> expected;
    for (Index i = root->index(); i > 0; --i) {
      if (query.since <= times[i] && times[i] <= query.until) expected.push_back(i);
    }
    EXPECT_EQ(Indexes(*root, query), expected) << from;
    EXPECT_EQ(Indexes(replica, query), expected) << from;
  }
}

TEST_F(WriteTimes, AreFoundWithoutReadingTheWholeLog) {
  constexpr int kWrites = 1000;
  Store& root = OpenRoot();
  const absl::Time start = clock_.Wall();
  for (int i = 0; i < kWrites; ++i) {
    clock_.Advance(Seconds(1));
    Put(root, "k", std::to_string(i));
  }
  // A walk from either end would stumble on these.
  const std::shared_ptr<internal::Database> database = DatabaseOf(root);
  internal::Engine::WriteSet holes(database->engine());
  for (const Index index : {3, kWrites - 3}) {
    holes.Delete(internal::Column::kLog, internal::LogKey(index));
  }
  Must(database->WriteUnsynced(holes));
  EXPECT_THAT(root.IndexAt(start + Seconds(333.5)), IsOkAndHolds(333));
}

TEST(CommitTimes, AreThinnedOnlyFarBeforeTheLog) {
  constexpr Index kTrimmed = 10'000'000;
  const internal::Watermarks watermarks{.expired = 1000, .log_trimmed = kTrimmed};
  const auto kept = [&](Index first) {
    int count = 0;
    for (Index index = first; index < first + 1024; ++index) {
      count += internal::CommitTime{index, index - 1, {}}.Expendable(watermarks) ? 0 : 1;
    }
    return count;
  };
  EXPECT_EQ(kept(1), 1);
  EXPECT_EQ(kept(5000), 4);
  EXPECT_EQ(kept(kTrimmed - 100'000), 1024);
  EXPECT_EQ(kept(kTrimmed), 1024);
}

using PromotedReplica = Rig;

TEST_F(PromotedReplica, KeepsAWeekWhetherItWasRunningOrNot) {
  Store& root = OpenRoot();
  Replica& running = OpenReplica("running");
  OpenReplica("stopped");
  Close("stopped");
  Put(root, "k", "1");
  Reach(running, Put(root, "k", "2"));
  Close("root");
  Must(CoreOf(running).parts().Promote(0));
  clock_.Advance(Hours(6 * 24));
  Must(running.Compact());
  EXPECT_THAT(running.GetAt("k", 1), Holds("1"));
  clock_.Advance(Hours(24));
  Must(running.Compact());
  EXPECT_THAT(running.GetAt("k", 1), StatusIs(kOutOfRange));
  EXPECT_THAT(Indexes(running, {}), IsEmpty());

  Close("running");
  Must(qs::Promote(dir("stopped")));
  for (const char* name : {"running", "stopped"}) {
    EXPECT_EQ(Must(DirectoryRetention(dir(name))).log_age, Hours(7 * 24)) << name;
  }
  EXPECT_EQ(internal::RetentionOncePromoted({.history = Hours(1)}).history, Hours(1));
}

}  // namespace
}  // namespace qs::test
