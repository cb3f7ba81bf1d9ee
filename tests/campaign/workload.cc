#include "tests/campaign/workload.h"

#include <algorithm>
#include <future>
#include <utility>

#include "absl/time/clock.h"
#include "lib/util/status.h"
#include "tests/support/data.h"

namespace qs::campaign {
namespace {

using absl::Milliseconds;
using internal::Annotate;
using internal::Deadline;

constexpr uint64_t kLeast = 20;  // Successes that show a thing to be working.
constexpr int kWriters = 3;
constexpr int kReaders = 4;
constexpr int kAttachedReaders = 2;
constexpr absl::Duration kWritePeriod = Milliseconds(8);
constexpr absl::Duration kReadTimeout = Milliseconds(50);
constexpr absl::Duration kAfterError = Milliseconds(2);

// The node's error, if the call failed, and the checker's verdict on whatever it answered.
struct Outcome {
  absl::Status error = {};
  absl::StatusOr<Point> point = Point();
  size_t keys = 0;
};

std::string AttachedName(const Host& host) { return "the readers attached to " + host.name(); }

}  // namespace

Tally::Reads Tally::reads() const {
  Reads sum;
  for (const auto& [host, reads] : by_host) {
    sum.answered += reads.answered;
    sum.failed += reads.failed;
  }
  return sum;
}

absl::Status Tally::CheckEnough() const {
  for (const auto& [host, reads] : by_host) {
    // A node that is down fails its reads at once, so failures may well be the majority.
    if (reads.answered < std::max(kLeast, reads.failed / 4)) {
      return absl::InternalError(
          fmt::format("{} answered {} reads and failed {}", host, reads.answered, reads.failed));
    }
  }
  for (const auto& [call, reads] : by_call) {
    if (reads.answered == 0) return absl::InternalError(fmt::format("no {} succeeded", call));
  }
  if (!by_host.empty() && writes >= kLeast && watch_batches >= kLeast) return absl::OkStatus();
  return absl::InternalError(
      fmt::format("only {} writes and {} watched batches", writes, watch_batches));
}

// One thread's reads, in short bursts on one node after another.
class Workload::ReadLoop {
 public:
  ReadLoop(Workload& workload, uint64_t seed)
      : workload_(workload), history_(workload.history_), dice_(seed) {}

  void Run() {
    // A write through etcd passes a dozen threads, which would each queue behind busy readers.
    const absl::Duration rest = Milliseconds(workload_.fleet_.roots() > 1 ? 25 : 0);
    while (!workload_.stopping_) {
      Burst(*dice_.Pick(workload_.fleet_.hosts()));
      absl::SleepFor(rest);
    }
  }

 private:
  struct Call {
    const char* name;
    uint64_t weight;
    Outcome (ReadLoop::*make)();
    int run = 1;  // Quick calls come several in a row, so that waits do not take all the time.
  };
  // Kept while the node commits, compacts and resyncs.
  struct Held {
    std::shared_ptr<Session> session;
    std::unique_ptr<Snapshot> snapshot;
    Point point;
    Deadline until = Deadline::Now();
  };

  void Burst(const Host& host) {
    static constexpr Call kCalls[] = {
        {"Get", 150, &ReadLoop::Get, 16},
        {"GetInto", 30, &ReadLoop::GetInto, 16},
        {"GetFirst", 16, &ReadLoop::GetFirst, 4},
        {"Get with max_age", 10, &ReadLoop::GetFresh},
        {"Stats", 2, &ReadLoop::Stats},
        {"GetAsync", 3, &ReadLoop::GetAsync},
        {"MultiGet", 16, &ReadLoop::MultiGet, 4},
        {"MultiGetInto", 16, &ReadLoop::MultiGetInto, 4},
        {"GetAt", 10, &ReadLoop::GetAt, 4},
        {"Scan", 3, &ReadLoop::Scan},
        {"Scan in reverse", 2, &ReadLoop::ScanInReverse},
        {"Seek", 2, &ReadLoop::Seek},
        {"snapshot read", 6, &ReadLoop::ReadHeld},
        {"Get after WaitFor", 3, &ReadLoop::GetAfterWait},
    };
    host_ = &host;
    session_ = host.session();
    std::erase_if(held_, [](const auto& held) { return held.second.until.passed(); });
    Tally::Reads counts[std::size(kCalls)];
    uint64_t keys = 0;
    bool failed = false;
    const Call* current = nullptr;
    int left = 0;
    for (const Deadline end = Deadline::After(Milliseconds(3)); !failed && !end.passed();) {
      if (left == 0) left = (current = &dice_.Weighted(kCalls))->run;
      --left;
      const Call& call = *current;
      if (call.make == &ReadLoop::GetAt && host.spec().role == Role::kProxy) continue;
      floor_ = session_->floor->Get();
      options_ = {.timeout = kReadTimeout, .fill_cache = !dice_.OneIn(8)};
      const Outcome outcome = (this->*call.make)();
      if (session_->crashed) {
        failed = true;
        break;
      }
      workload_.Report(host, Annotate(outcome.point.status(), call.name));
      if (outcome.point.ok()) session_->floor->Raise(*outcome.point);
      keys += outcome.keys;
      ++(outcome.error.ok() ? counts[&call - kCalls].answered : counts[&call - kCalls].failed);
      if (outcome.error.ok()) continue;
      workload_.Report(host, Annotate(workload_.fleet_.CheckError(outcome.error), call.name));
      failed = !absl::IsOutOfRange(outcome.error);
    }
    if (failed) absl::SleepFor(kAfterError);

    const std::lock_guard lock(workload_.mu_);
    Tally& tally = workload_.tally_;
    tally.keys += keys;
    for (size_t i = 0; i < std::size(kCalls); ++i) {
      for (Tally::Reads* sum : {&tally.by_host[host.name()], &tally.by_call[kCalls[i].name]}) {
        sum->answered += counts[i].answered;
        sum->failed += counts[i].failed;
      }
    }
  }

  Reader& reader() const { return *session_->reader; }

  Outcome Judge(const std::string& key, Result result) const {
    if (!result.ok()) return {result.status()};
    return {{}, ExplainGet(history_, floor_, {key, *std::move(result)}), 1};
  }

  Outcome Get() {
    const std::string& key = PickKey(dice_);
    return Judge(key, reader().Get(key, options_));
  }

  Outcome GetInto() {
    const std::string& key = PickKey(dice_);
    const absl::StatusOr<std::optional<Index>> index = reader().GetInto(key, value_, options_);
    if (!index.ok()) return {index.status()};
    return Judge(key, *index ? std::optional(Entry{value_, **index}) : std::nullopt);
  }

  // A match also claims that the keys before it were absent at the same index.
  Outcome GetFirst() {
    const std::vector<std::string_view> keys = PickKeys();
    const absl::StatusOr<std::optional<Match>> got = reader().GetFirst(keys, value_, options_);
    if (!got.ok()) return {got.status()};
    const std::optional<Match>& match = *got;
    std::vector<Answer> answers(match ? match->position + 1 : keys.size());
    for (size_t i = 0; i < answers.size(); ++i) answers[i].key = keys.at(i);
    if (match) answers.back().entry = Entry{value_, match->index};
    return {{}, ExplainTogether(history_, floor_, answers), answers.size()};
  }

  Outcome GetFresh() {
    options_.max_age = dice_.Milliseconds(20, 2000);
    floor_ = std::max(floor_, history_.AcknowledgedBefore(Now() - options_.max_age));
    return Get();
  }

  // Checks the exact age that the node reports. A random max_age seldom comes close enough to the
  // true age to catch a small error.
  Outcome Stats() {
    const absl::Duration start = Now();
    const absl::StatusOr<NodeStats> stats = reader().Stats();
    if (!stats.ok()) return {stats.status()};
    if (!stats->position.ready) return {absl::UnavailableError("not ready")};
    return {{}, ExplainAge(history_, start, stats->position)};
  }

  Outcome GetAfterWait() {
    const Index index = floor_.index + dice_.Below(2);
    if (absl::Status status = reader().WaitFor(index, Milliseconds(1)); !status.ok()) {
      return {std::move(status)};
    }
    floor_.index = index;
    return Get();
  }

  Outcome GetAsync() {
    const std::string& key = PickKey(dice_);
    const auto promise = std::make_shared<std::promise<Result>>();
    reader().GetAsync(key, options_, [promise](Result got) { promise->set_value(std::move(got)); });
    return Judge(key, promise->get_future().get());
  }

  Outcome GetAt() {
    const std::string& key = PickKey(dice_);
    const Index newest = floor_.index + 2;
    const Index index = newest - std::min(newest, dice_.Below(dice_.OneIn(4) ? 1000 : 30));
    Result result = reader().GetAt(key, index);
    if (!result.ok()) return {result.status()};
    const Answer answer{key, *std::move(result)};
    return {{}, ExplainPast(history_, floor_, index, {&answer, 1}), 1};
  }

  Outcome MultiGet() { return MultiGetFrom(reader()); }
  Outcome MultiGetInto() {
    const std::vector<std::string_view> keys = PickKeys();
    absl::Status status = reader().MultiGetInto(keys, entries_, options_);
    return status.ok() ? Judge(keys, entries_) : Outcome{std::move(status)};
  }

  Outcome Scan() { return ScanFrom(reader(), /*reverse=*/false, /*seek=*/false); }
  Outcome ScanInReverse() { return ScanFrom(reader(), /*reverse=*/true, /*seek=*/false); }
  Outcome Seek() { return ScanFrom(reader(), /*reverse=*/dice_.OneIn(2), /*seek=*/true); }

  Outcome ReadHeld() {
    if (!held_.contains(host_) || held_[host_].session != session_) {
      absl::StatusOr<std::unique_ptr<Snapshot>> snapshot = reader().GetSnapshot(options_);
      if (!snapshot.ok()) return {snapshot.status()};
      const absl::StatusOr<Point> point =
          ExplainCurrent(history_, floor_, (*snapshot)->index(), {});
      if (!point.ok()) return {{}, point};
      held_[host_] = {session_, *std::move(snapshot), *point,
                      Deadline::After(dice_.Milliseconds(0, 600))};
    }
    const auto& [session, snapshot, point, until] = held_[host_];
    floor_ = point;
    const bool reverse = dice_.OneIn(2);
    const bool seek = dice_.OneIn(2);
    Outcome outcome = dice_.OneIn(4) ? ScanFrom(*snapshot, reverse, seek) : MultiGetFrom(*snapshot);
    if (outcome.keys > 0 && outcome.point.ok() && outcome.point->index != point.index) {
      return {{}, absl::InternalError("a snapshot left " + ToString(point))};
    }
    return outcome;
  }

  std::vector<std::string_view> PickKeys() {
    std::vector<std::string_view> keys(dice_.Between(2, 8));
    for (std::string_view& key : keys) key = PickKey(dice_);
    return keys;
  }

  Outcome Judge(const std::vector<std::string_view>& keys, const Entries& got) const {
    if (got.entries.size() != keys.size()) return {{}, absl::InternalError("answers are missing")};
    std::vector<Answer> answers;
    answers.reserve(keys.size());
    for (size_t i = 0; i < keys.size(); ++i) {
      answers.push_back({std::string(keys[i]), got.entries[i]});
    }
    return {{}, ExplainCurrent(history_, floor_, got.index, answers), answers.size()};
  }

  template <typename Source>
  Outcome MultiGetFrom(Source& source) {
    const std::vector<std::string_view> keys = PickKeys();
    const absl::StatusOr<Entries> got = source.MultiGet({keys.begin(), keys.end()}, options_);
    return got.ok() ? Judge(keys, *got) : Outcome{got.status()};
  }

  // With `seek`, it reads a few items, moves to a random key and then reads the rest.
  template <typename Source>
  Outcome ScanFrom(Source& source, bool reverse, bool seek) {
    const ScanOptions scan{.prefix = PickKey(dice_).substr(0, dice_.OneIn(20) ? 0 : 4),
                           .limit = dice_.OneIn(4) ? dice_.Between(1, 10) : 0,
                           .keys_only = dice_.OneIn(3),
                           .read = options_,
                           .reverse = reverse};
    const absl::StatusOr<std::unique_ptr<Scanner>> scanner = source.Scan(scan);
    if (!scanner.ok()) return {scanner.status()};
    absl::Status error;
    uint64_t taken = 0;
    std::vector<Answer> answers;
    // What came before an error must be right too.
    const auto read = [&](uint64_t most, const Walk& walk) -> absl::Status {
      std::vector<Item> items;
      bool ended = false;
      while (error.ok() && !ended && items.size() < most) {
        absl::StatusOr<std::optional<Item>> item = (*scanner)->Next();
        error = item.status();
        ended = item.ok() && !item->has_value();
        if (item.ok() && !ended) items.push_back(**std::move(item));
      }
      taken += items.size();
      if (scan.limit != 0 && taken > scan.limit) return absl::InternalError("it passed its limit");
      const bool complete = ended && (scan.limit == 0 || taken < scan.limit);
      QS_ASSIGN_OR_RETURN(const std::vector<Answer> claims,
                          ClaimsOfScan(scan.prefix, std::move(items), complete, walk));
      answers.insert(answers.end(), claims.begin(), claims.end());
      return absl::OkStatus();
    };
    absl::Status verdict = read(seek ? dice_.Below(30) : UINT64_MAX, {reverse});
    if (seek && error.ok()) {
      const std::span<const std::string> inside = KeysUnder(scan.prefix);
      const std::string& key = dice_.OneIn(4) ? PickKey(dice_) : dice_.Pick(inside);
      error = (*scanner)->Seek(key);
      verdict.Update(read(UINT64_MAX, {reverse, key}));
    }
    if (!verdict.ok()) return {error, verdict};
    return {error, ExplainCurrent(history_, floor_, (*scanner)->index(), answers, scan.keys_only),
            answers.size()};
  }

  Workload& workload_;
  const History& history_;
  Dice dice_;
  std::map<const Host*, Held> held_;
  // The calls that fill buffers get these each time, so that leftovers would show.
  std::string value_;
  Entries entries_;

  // Of the call in progress.
  const Host* host_ = nullptr;
  std::shared_ptr<Session> session_;
  Point floor_;
  ReadOptions options_;
};

Workload::Workload(Fleet& fleet, uint64_t seed)
    : fleet_(fleet),
      history_(fleet.history()),
      watches_({{{.prefix = ""}, {}},
                {{.prefix = "a/1"}, {}},
                {{.prefix = "b/", .keys_only = true}, {}}}) {
  // Threads share one client. A process serves one thread, since it has one worker.
  std::vector<AttachedChecker*> attached;
  for (int i = 0; i < kAttachedReaders && !attachable_.empty(); ++i) {
    if (i == 0 || attached_.back().takes_signals()) {
      attached_.emplace_back(history_, fleet.Attach(), attachable_.size());
    }
    attached.push_back(&attached_.back());
    if (!attached_.back().takes_signals()) continue;
    // These are named in advance, so that a run without them is not enough.
    tally_.by_call.insert({{AttachedChecker::kStopped, {}}, {AttachedChecker::kKilled, {}}});
  }

  Dice dice(seed);
  for (int i = 0; i < kWriters; ++i) {
    threads_.emplace_back([this, i, seed] { Write(i, Dice(seed + i)); });
  }
  for (int i = 0; i < kReaders; ++i) {
    threads_.emplace_back([this, seed = dice.Next()] { ReadLoop(*this, seed).Run(); });
  }
  for (WatchProgress& watch : watches_) {
    threads_.emplace_back([this, &watch, seed = dice.Next()] { Watch(watch, Dice(seed)); });
  }
  for (AttachedChecker* checker : attached) {
    threads_.emplace_back(
        [this, checker, seed = dice.Next()] { ReadAttached(*checker, Dice(seed)); });
  }
}

Workload::~Workload() {
  stopping_ = true;
  for (std::thread& thread : threads_) thread.join();
}

// The writers wake together with consecutive writes, which then often share a commit. With several
// roots they mostly race for one index instead, which only one of them may get.
void Workload::Write(Index number, Dice dice) {
  const size_t roots = fleet_.roots();
  while (!stopping_) {
    absl::SleepFor(kWritePeriod - (absl::Now() - absl::UnixEpoch()) % kWritePeriod +
                   absl::Microseconds(50 * number));
    const std::shared_lock writing(writing_);
    if (paused_) continue;
    // Mostly its own, so that a root which is cut off does not hold up every writer.
    const Host& root = fleet_.root((number + (dice.OneIn(16) ? 1 : 0)) % roots);
    // In this order, no write can reach the root of a later generation than it was planned for.
    const std::shared_ptr<Session> session = root.session();
    const History::Planned write = history_.Plan(roots == 1 || dice.OneIn(8) ? number : 0);
    const absl::StatusOr<Index> index = dynamic_cast<Writer&>(*session->reader).Write(write.batch);
    if (session->crashed || absl::IsAborted(index.status())) continue;
    Report(root, Annotate(index.ok() ? history_.Acknowledge(write.point, *index)
                                     : fleet_.CheckError(index.status()),
                          "Write"));
    // The root that acknowledged a write holds it, through any crash.
    if (index.ok()) session->floor->Raise(write.point);
    const std::lock_guard lock(mu_);
    tally_.writes += index.ok() ? 1 : 0;
  }
}

void Workload::ReadAttached(AttachedChecker& checker, Dice dice) {
  constexpr int kBurst = 24;
  while (!stopping_) {
    const size_t node = dice.Below(attachable_.size());
    const Host& host = *attachable_[node];
    for (int left = kBurst; left > 0; --left) {
      const AttachedChecker::Outcome outcome = checker.Read(node, dice);
      const bool failed = !outcome.error.ok();
      Report(host, Annotate(outcome.verdict, outcome.call));
      if (failed) Report(host, Annotate(fleet_.CheckError(outcome.error), outcome.call));
      if (failed) left /= 2;  // Each may have waited for its timeout.

      const std::lock_guard lock(mu_);
      tally_.keys += outcome.keys;
      for (Tally::Reads* sum :
           {&tally_.by_host[AttachedName(host)], &tally_.by_call[outcome.call]}) {
        ++(failed ? sum->failed : sum->answered);
      }
    }
    absl::SleepFor(Milliseconds(1));
  }
}

// Moves from node to node with its cursor.
void Workload::Watch(WatchProgress& progress, Dice dice) {
  WatchChecker checker(history_, progress.options);
  while (!stopping_) {
    if (dice.OneIn(20)) checker.StartOver();
    const Host& host = *dice.Pick(fleet_.hosts());
    const absl::Status status =
        WatchOn(*host.session(), checker, progress, dice.Milliseconds(20, 600));
    Report(host, Annotate(status, "Watch"));
    absl::SleepFor(kAfterError);
  }
}

absl::Status Workload::WatchOn(const Session& session, WatchChecker& checker,
                               WatchProgress& progress, absl::Duration stay) {
  const absl::StatusOr<std::unique_ptr<Watcher>> watcher = session.reader->Watch(checker.Resume());
  if (!watcher.ok()) return fleet_.CheckError(watcher.status());
  for (const Deadline end = Deadline::After(stay); !end.passed() && !stopping_;) {
    absl::StatusOr<WatchEvent> event = (*watcher)->Next(Milliseconds(20));
    if (session.crashed || absl::IsCancelled(event.status())) break;
    const std::optional kind = event.ok() ? std::optional(event->kind) : std::nullopt;
    if (kind == WatchEvent::Kind::kBatch || kind == WatchEvent::Kind::kSynced) {
      session.floor->Raise({event->cursor.generation, event->cursor.index});
    }
    QS_RETURN_IF_ERROR(event.ok() ? checker.Accept(*event) : fleet_.CheckError(event.status()));
    QS_RETURN_IF_ERROR(checker.AcceptCursor((*watcher)->cursor()));
    if (!kind) absl::SleepFor(kAfterError);

    const std::lock_guard lock(mu_);
    tally_.watch_batches += kind == WatchEvent::Kind::kBatch ? 1 : 0;
    tally_.watch_resets += kind == WatchEvent::Kind::kReset ? 1 : 0;
    if (const auto& cursor = checker.cursor())
      progress.reached = {cursor->generation, cursor->index};
  }
  return absl::OkStatus();
}

absl::Status Workload::AwaitProgress() const {
  Tally before = tally();
  std::vector<std::string> names;
  for (const std::unique_ptr<Host>& host : fleet_.hosts()) {
    names.push_back(host->name());
    if (host->spec().attachable) names.push_back(AttachedName(*host));
  }
  std::string idle;
  const bool progressed = test::Eventually(
      [&] {
        Tally now = tally();
        idle = now.writes < before.writes + kLeast ? "the writers" : "";
        for (const std::string& name : names) {
          if (now.by_host[name].answered < before.by_host[name].answered + kLeast) idle = name;
        }
        return idle.empty() || !verdict().ok();
      },
      3 * test::kPatience);
  return progressed ? verdict() : absl::InternalError(idle + " did not recover from the faults");
}

absl::Status Workload::AwaitEnough() const {
  absl::Status enough;
  test::Eventually([&] { return (enough = tally().CheckEnough()).ok(); });
  return enough;
}

absl::Status Workload::Converge() {
  paused_ = true;
  { const std::lock_guard drained(writing_); }
  QS_RETURN_IF_ERROR(fleet_.Converge());
  const Point goal = history_.committed();
  for (const WatchProgress& watch : watches_) {
    const bool arrived = test::Eventually([&] {
      const std::lock_guard lock(mu_);
      return watch.reached >= goal || !verdict_.ok();
    });
    if (!arrived) return absl::InternalError("a watch never reached " + ToString(goal));
  }
  for (const AttachedChecker& checker : attached_) {
    for (size_t node = 0; node < attachable_.size(); ++node) {
      if (test::Eventually([&] { return checker.floor(node) >= goal || !verdict().ok(); }))
        continue;
      return absl::InternalError(AttachedName(*attachable_[node]) + " never reached " +
                                 ToString(goal));
    }
  }
  paused_ = false;
  return verdict();
}

void Workload::Report(const Host& host, const absl::Status& status) {
  if (status.ok()) return;
  const std::lock_guard lock(mu_);
  verdict_.Update(Annotate(status, host.name()));
}

absl::Status Workload::verdict() const {
  const std::lock_guard lock(mu_);
  return verdict_;
}

Tally Workload::tally() const {
  const std::lock_guard lock(mu_);
  return tally_;
}

}  // namespace qs::campaign
