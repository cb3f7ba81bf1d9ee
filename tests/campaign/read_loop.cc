// The workload's readers, which make every kind of read.
#include <algorithm>
#include <future>
#include <utility>

#include "absl/time/clock.h"
#include "lib/util/status.h"
#include "tests/campaign/workload.h"

namespace qs::campaign {
namespace {

using absl::Milliseconds;
using internal::Annotate;
using internal::Deadline;

constexpr absl::Duration kReadTimeout = Milliseconds(50);

// The node's error, if the call failed, and the checker's verdict on whatever it answered.
struct Outcome {
  absl::Status error = {};
  absl::StatusOr<Point> point = Point();
  size_t keys = 0;
};

}  // namespace

// One thread's reads, in short bursts on one node after another.
class Workload::ReadLoop {
 public:
  ReadLoop(Workload& workload, uint64_t seed, bool from_memory)
      : workload_(workload), history_(workload.history_), dice_(seed), from_memory_(from_memory) {}

  void Run() {
    // A write through etcd passes a dozen threads, which would each queue behind busy readers.
    const absl::Duration rest = Milliseconds(workload_.fleet_.roots() > 1 ? 25 : 10);
    while (!workload_.stopping_) {
      const Host& host = *dice_.Pick(workload_.fleet_.hosts());
      const bool quick = from_memory_ && quick_reads_ < workload_.quick_reads_;
      if (quick) BurstFromMemory(host);
      if (!from_memory_) Burst(host);
      absl::SleepFor(quick ? absl::Microseconds(200) : rest);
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

  // These reads race with commits and take no lock, so they need the most tries.
  void BurstFromMemory(const Host& host) {
    constexpr int kBurst = 10'000;
    const std::shared_ptr<Session> session = host.session();
    Node& node = dynamic_cast<Node&>(*session->reader);
    uint64_t answered = 0;
    for (int i = 0, unknown = 0; i < kBurst && unknown < 100 + i / 2; ++i) {
      const Point floor = session->floor->Get();
      const std::string& key = PickKey(dice_);
      std::optional<Result> result = node.TryGet(key);
      if (session->crashed) break;
      if (!result) {
        ++unknown;
        continue;
      }
      if (!result->ok()) {
        workload_.Report(host, Annotate(workload_.fleet_.CheckError(result->status()), "TryGet"));
        break;
      }
      const absl::StatusOr<Point> point = ExplainGet(history_, floor, {key, **std::move(result)});
      if (!point.ok()) return workload_.Report(host, Annotate(point.status(), "TryGet"));
      if (*point > floor) session->floor->Raise(*point);
      ++answered;
    }
    quick_reads_ += answered;
    // They are counted apart from the host's, where they would hide a node that fails all else.
    const std::lock_guard lock(workload_.mu_);
    workload_.tally_.keys += answered;
    workload_.tally_.by_call["TryGet"].answered += answered;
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
    const std::string wide = HasManyKeys() ? "b" : "";
    const ScanOptions scan{.prefix = dice_.OneIn(20) ? wide : PickPrefix(dice_),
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
  const bool from_memory_;
  uint64_t quick_reads_ = 0;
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

void Workload::Read(uint64_t seed, bool from_memory) { ReadLoop(*this, seed, from_memory).Run(); }

}  // namespace qs::campaign
