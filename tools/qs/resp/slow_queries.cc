#include "resp/slow_queries.h"

#include <algorithm>
#include <functional>
#include <memory>
#include <semaphore>
#include <span>
#include <utility>

#include "absl/time/clock.h"
#include "resp/glob.h"
#include "resp/parser.h"
#include "resp/queries.h"
#include "serve/databases.h"
#include "util/status.h"

namespace qs::program {
namespace {

constexpr size_t kMaxReplyBytes = size_t{64} << 20;
constexpr size_t kBatchReplyBytes = size_t{1} << 20;
// A proxy fetches this many values at once. More would let large values take too much memory.
constexpr size_t kKeysPerRead = 16;
// A page of a scan ends at whichever of these it reaches first.
constexpr size_t kPageBytes = size_t{1} << 20;
constexpr absl::Duration kPageTime = absl::Milliseconds(200);

// One permit of a semaphore, taken when it is first needed and returned by the destructor.
class Permit {
 public:
  explicit Permit(std::counting_semaphore<>& permits) : permits_(permits) {}
  Permit(const Permit&) = delete;
  ~Permit() {
    if (taken_) permits_.release();
  }

  // Returns whether it holds the permit. Once it does, later calls return true at once.
  bool Take(absl::Duration timeout) {
    taken_ = taken_ || permits_.try_acquire_for(absl::ToChronoMilliseconds(timeout));
    return taken_;
  }

 private:
  std::counting_semaphore<>& permits_;
  bool taken_ = false;
};

// These bound how many workers at once do the two things that may take much memory: fetching a
// group of values together, and building a large reply.
std::counting_semaphore<> group_permits(2);
std::counting_semaphore<> large_reply_permits(4);

class SnapshotSource final : public Source {
 public:
  SnapshotSource(Node* node, std::span<const Command> commands, ScanCursors& cursors,
                 absl::Time deadline)
      : Source(node, kMaxReplyBytes), cursors_(cursors), deadline_(deadline) {
    for (const Command& command : commands) {
      if (!command.needs_values()) continue;
      wanted_.insert(wanted_.end(), command.arguments.begin(), command.arguments.end());
    }
    opened_ = Open(std::ranges::any_of(
        commands, [](const Command& command) { return command.verb == Verb::kDbsize; }));
  }

  absl::StatusOr<std::optional<std::string_view>> Value(std::string_view key) override {
    QS_RETURN_IF_ERROR(opened_);
    if (value_bytes_ > 2 * kBatchReplyBytes &&
        !large_reply_permit_.Take(std::min(TimeLeft(deadline_), absl::Minutes(1)))) {
      return absl::ResourceExhaustedError("too many large replies are being made; try again");
    }
    QS_ASSIGN_OR_RETURN(const std::optional<std::string_view> value, Read(key));
    value_bytes_ += value.value_or("").size();
    return value;
  }

  absl::StatusOr<bool> Exists(std::string_view key) override {
    QS_ASSIGN_OR_RETURN(const std::optional<absl::Time> expiry, Expiry(key));
    return expiry.has_value();
  }

  // This scans for the one key without its value, so that a proxy does not have to fetch it.
  absl::StatusOr<std::optional<absl::Time>> Expiry(std::string_view key) override {
    QS_RETURN_IF_ERROR(opened_);
    QS_ASSIGN_OR_RETURN(const auto scanner, snapshot_->Scan({.begin = std::string(key),
                                                             .end = std::string(key) + '\0',
                                                             .limit = 1,
                                                             .keys_only = true,
                                                             .read = Options()}));
    QS_ASSIGN_OR_RETURN(const std::optional<Item> item, scanner->Next());
    if (!item) return std::nullopt;
    return scanner->expires();
  }

  absl::StatusOr<uint64_t> CountKeys() override {
    QS_RETURN_IF_ERROR(opened_);
    if (!key_count_) return absl::UnavailableError("writes kept overtaking the count; try again");
    return *key_count_;
  }

  absl::StatusOr<ScanPage> Scan(const ScanRequest& request) override {
    QS_RETURN_IF_ERROR(opened_);
    QS_ASSIGN_OR_RETURN(const std::string begin, cursors_.Find(*node, request.cursor));
    QS_ASSIGN_OR_RETURN(const auto scanner, snapshot_->Scan({.prefix = GlobPrefix(request.pattern),
                                                             .begin = begin,
                                                             .keys_only = true}));
    ScanPage page;
    for (size_t seen = 0, bytes = 0;; ++seen) {
      QS_ASSIGN_OR_RETURN(std::optional<Item> item, scanner->Next());
      if (!item) return page;
      if (seen == request.count || bytes >= kPageBytes ||
          (seen > 0 && absl::Now() - start_ > kPageTime)) {
        page.cursor = cursors_.Add(*node, request.cursor, std::move(item->key));
        return page;
      }
      if (!GlobMatches(request.pattern, item->key)) continue;
      bytes += sizeof(std::string) + item->key.size();
      page.keys.push_back(std::move(item->key));
    }
  }

 private:
  static std::optional<std::string_view> ViewOf(const std::optional<Entry>& entry) {
    return entry ? std::optional<std::string_view>(entry->value) : std::nullopt;
  }

  absl::StatusOr<std::optional<std::string_view>> Read(std::string_view key) {
    // The keys are views into one buffer, so their addresses are in the order of the commands.
    const auto precedes = [](std::string_view a, std::string_view b) {
      return std::less<>()(a.data(), b.data());
    };
    const auto at = std::lower_bound(wanted_.begin(), wanted_.end(), key, precedes);
    const auto position = static_cast<size_t>(at - wanted_.begin());
    if (position >= group_end_) {
      group_begin_ = position;
      const bool together = position + 1 < wanted_.size() &&
                            node->position().role == Role::kProxy &&
                            group_permit_.Take(absl::ZeroDuration());
      group_end_ = std::min(position + (together ? kKeysPerRead : 1), wanted_.size());
      group_ = Entries();
      group_ = snapshot_->MultiGet({at, at + (group_end_ - group_begin_)}, Options());
    }
    if (group_.ok()) return ViewOf(group_->entries[position - group_begin_]);
    if (group_end_ - group_begin_ == 1) return group_.status();
    // One key that cannot be read must not fail the commands beside it.
    QS_ASSIGN_OR_RETURN(alone_, snapshot_->Get(key, Options()));
    return ViewOf(alone_);
  }

  ReadOptions Options() const { return {.timeout = TimeLeft(deadline_)}; }

  // A snapshot does not know its number of keys. The node's number is the snapshot's if the node
  // had reached that index before it counted, and had not passed it afterwards.
  absl::Status Open(bool with_count) {
    constexpr int kTries = 32;
    if (node == nullptr) return absl::FailedPreconditionError("no database is selected");
    QS_RETURN_IF_ERROR(CheckNotDeposed(*node));
    QS_ASSIGN_OR_RETURN(snapshot_, node->GetSnapshot());
    for (int tries = 0; with_count && !key_count_ && tries < kTries; ++tries) {
      QS_ASSIGN_OR_RETURN(const NodeStats stats, node->Stats());
      QS_ASSIGN_OR_RETURN(snapshot_, node->GetSnapshot());
      if (snapshot_->index() == stats.position.index &&
          node->position().generation_id == stats.position.generation_id) {
        key_count_ = stats.keys;
      } else {
        // The snapshot may show a commit that is not yet announced.
        node->WaitFor(snapshot_->index(), TimeLeft(deadline_)).IgnoreError();
      }
    }
    return absl::OkStatus();
  }

  ScanCursors& cursors_;
  const absl::Time start_ = absl::Now();
  const absl::Time deadline_;
  absl::Status opened_;
  std::unique_ptr<Snapshot> snapshot_;
  std::optional<uint64_t> key_count_;
  std::vector<std::string_view> wanted_;  // Every key whose value will be asked for.
  absl::StatusOr<Entries> group_;         // The values of a range of those.
  size_t group_begin_ = 0;
  size_t group_end_ = 0;
  std::optional<Entry> alone_;
  size_t value_bytes_ = 0;
  Permit group_permit_{group_permits};
  Permit large_reply_permit_{large_reply_permits};
};

}  // namespace

CommandList::CommandList(std::string_view bytes) {
  std::vector<size_t> word_ends;
  for (size_t at = 0; at < bytes.size();) {
    at += ParseCommand(bytes.substr(at), bytes.size(), words).bytes;
    if (words.size() == (word_ends.empty() ? 0 : word_ends.back())) continue;
    word_ends.push_back(words.size());
    ends.push_back(at);
  }
  size_t first = 0;
  for (const size_t end : word_ends) {
    commands.push_back(Command::Of(std::span(words).subspan(first, end - first)));
    first = end;
  }
}

std::optional<SlowReplies> AnswerSlowly(const SlowQueries& queries, ScanCursors& cursors,
                                        const ReadPool::Attempt& attempt) {
  const CommandList list(queries.commands);
  SnapshotSource source(queries.node, list.commands, cursors, attempt.deadline);
  SlowReplies replies;
  Reply whole(replies.bytes, queries.version);
  if (queries.is_transaction) whole.Array(list.commands.size());
  for (const Command& command : list.commands) {
    if (!queries.is_transaction && whole.size() > kBatchReplyBytes) break;
    if (const absl::Status room = source.CheckRoom(whole); !room.ok()) {
      ReplaceWithError(room, whole);
      break;
    }
    Reply reply = whole.Element();
    const absl::Status status = AnswerQuery(command, source, reply);
    if (!attempt.is_last && absl::IsDeadlineExceeded(status)) return std::nullopt;
    if (!status.ok()) ReplaceWithError(status, reply);
    replies.command_bytes = list.ends[replies.count++];
  }
  if (queries.is_transaction) replies = {.bytes = std::move(replies.bytes), .count = 1};
  return replies;
}

}  // namespace qs::program
