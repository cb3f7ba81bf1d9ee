#include "tests/campaign/workload.h"

#include <algorithm>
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
constexpr int kReaders = 3;
constexpr int kAttachedReaders = 2;
constexpr absl::Duration kWritePeriod = Milliseconds(8);

std::string AttachedName(const Host& host) { return "the readers attached to " + host.name(); }

}  // namespace

Tally::Reads Tally::reads() const {
  Reads sum;
  for (const auto& [call, reads] : by_call) {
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

Workload::Workload(Fleet& fleet, uint64_t seed)
    : fleet_(fleet),
      history_(fleet.history()),
      watches_({{{.prefix = HasManyKeys() ? "k/000" : ""}, {}},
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
    threads_.emplace_back([this, seed = dice.Next()] { Read(seed, /*from_memory=*/false); });
  }
  // Through a client, no read is from memory.
  if (dynamic_cast<Node*>(fleet.root().session()->reader.get()) != nullptr && fleet.roots() == 1) {
    threads_.emplace_back([this, seed = dice.Next()] { Read(seed, /*from_memory=*/true); });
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
    absl::SleepFor(Milliseconds(3));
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
