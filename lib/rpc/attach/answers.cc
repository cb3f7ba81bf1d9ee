#include "lib/rpc/attach/answers.h"

#include <algorithm>
#include <cstring>
#include <utility>
#include <vector>

#include "lib/db/read_path.h"
#include "lib/db/shared_state.h"
#include "lib/util/status.h"

namespace qs::internal::attach {
namespace {

using KeyList = std::vector<std::string_view>;

template <typename Struct>
void AppendStruct(std::string& out, const Struct& value) {
  out.append(reinterpret_cast<const char*>(&value), sizeof(value));
}

std::optional<KeyList> ParseKeys(size_t count, std::string_view payload) {
  KeyList keys(count);
  std::string_view rest = payload.substr(count * sizeof(uint32_t));
  for (size_t i = 0; i < count; ++i) {
    uint32_t size = 0;
    std::memcpy(&size, payload.data() + i * sizeof(size), sizeof(size));
    if (size > rest.size()) return std::nullopt;
    keys[i] = rest.substr(0, size);
    rest.remove_prefix(size);
  }
  return rest.empty() ? std::optional(std::move(keys)) : std::nullopt;
}

int CodeOf(const absl::Status& status) {
  switch (status.code()) {
    case absl::StatusCode::kDeadlineExceeded:
      return QS_TIMEOUT;
    case absl::StatusCode::kDataLoss:
      return QS_DAMAGED;
    case absl::StatusCode::kResourceExhausted:
      return QS_EXHAUSTED;
    case absl::StatusCode::kNotFound:
      return QS_INVALID;
    default:
      return QS_UNAVAILABLE;
  }
}

// A reply in the making, whose bytes start with room for the Reply.
struct Draft {
  void Fail(const absl::Status& status) {
    constexpr size_t kMostTextBytes = 400;
    reply.code = CodeOf(status);
    bytes.resize(sizeof(Reply));
    bytes += Message(status).substr(0, kMostTextBytes);
  }

  Answer Finish() && {
    reply.bytes = bytes.size() - sizeof(Reply);
    std::memcpy(bytes.data(), &reply, sizeof(Reply));
    return {std::move(bytes)};
  }

  Reply reply;
  std::string bytes = std::string(sizeof(Reply), '\0');
};

// ReadFirstInto for a single key, which needs no view of the database and so is cheaper.
absl::StatusOr<std::optional<Match>> ReadOneInto(Core& core, std::string_view key,
                                                 const ReadOptions& options, std::string& value) {
  QS_ASSIGN_OR_RETURN(std::optional<StoredEntry> entry,
                      CountIfFails(core, [&] { return Read(core, key, options, Form::kDecoded); }));
  if (!entry) return std::nullopt;
  value = std::move(entry->bytes);
  return Match{0, entry->index};
}

absl::Status GetFirst(Core& core, const KeyList& keys, const ReadOptions& options, size_t capacity,
                      Draft& draft) {
  std::string value;
  QS_ASSIGN_OR_RETURN(const std::optional<Match> match,
                      keys.size() == 1 ? ReadOneInto(core, keys[0], options, value)
                                       : ReadFirstInto(core, keys, options, value));
  if (!match) return absl::OkStatus();
  draft.reply.code = QS_FOUND;
  draft.reply.position = match->position;
  draft.reply.size = value.size();
  draft.reply.index = match->index;
  if (value.size() <= capacity) draft.bytes += value;
  return absl::OkStatus();
}

absl::Status GetMany(Core& core, const KeyList& keys, const ReadOptions& options, size_t capacity,
                     Draft& draft) {
  QS_ASSIGN_OR_RETURN(Entries found, ReadManyDecoded(core, {keys.begin(), keys.end()}, options));
  draft.reply.index = found.index;
  for (const std::optional<Entry>& entry : found.entries) {
    if (entry) draft.reply.size += entry->value.size();
  }
  if (draft.reply.size > capacity) return absl::OkStatus();
  draft.bytes.reserve(sizeof(Reply) + keys.size() * sizeof(ValueHeader) + draft.reply.size);
  for (const std::optional<Entry>& entry : found.entries) {
    AppendStruct(draft.bytes,
                 entry ? ValueHeader{entry->value.size(), entry->index} : ValueHeader());
  }
  for (std::optional<Entry>& entry : found.entries) {
    if (entry) draft.bytes += std::exchange(entry->value, {});
  }
  return absl::OkStatus();
}

// The commit that makes a node ready tells attached readers first, and the node's own threads a
// moment later. A request that arrives in between waits, because its reader has been told that the
// node is ready and must not now hear that it has not caught up.
absl::Status AwaitReadinessIfAnnounced(Core& core, absl::Duration timeout) {
  if (core.ready() || core.cache().shared_state()->header().ready == 0) return absl::OkStatus();
  return core.WaitFor(0, Deadline::After(timeout));
}

// Tries for a second at a time, so as to notice a reader that has left. On a proxy, a fetch goes on
// after a try has timed out, and the next try joins it.
absl::Status AnswerRead(Core& core, const Request& request, const KeyList& keys,
                        absl::FunctionRef<bool()> wanted, Draft& draft) {
  const Deadline deadline = Deadline::After(absl::Microseconds(request.timeout_micros));
  const auto read = request.call == Call::kGetFirst ? GetFirst : GetMany;
  while (true) {
    const ReadOptions options = {.timeout = std::min(deadline.remaining(), absl::Seconds(1)),
                                 .max_age = kAgeJudgedByCaller};
    absl::Status status = AwaitReadinessIfAnnounced(core, options.timeout);
    if (status.ok()) status = read(core, keys, options, request.capacity, draft);
    if (!absl::IsDeadlineExceeded(status) || deadline.passed() || !wanted()) return status;
    if (ReadMeter::Current() != nullptr) ReadMeter::Current()->Release();
  }
}

std::optional<Answer> Greet(const AttachedDatabases& databases, const AttachedDatabase*& database,
                            std::string_view name, uint64_t known_owner) {
  Draft draft;
  const auto found = databases.find(name);
  if (found == databases.end()) {
    draft.Fail(absl::NotFoundError(fmt::format("this node has no database {}", Quote(name))));
    return std::move(draft).Finish();
  }
  database = found->second.get();
  database->Refresh();
  database->Describe(draft.reply);
  const Greeting greeting = database->greeting();
  AppendStruct(draft.bytes, greeting);
  Answer answer = std::move(draft).Finish();
  if (greeting.owner == known_owner) return answer;
  answer.tables_file = database->memory().DuplicateFile();
  if (!answer.tables_file.is_open()) return std::nullopt;
  return answer;
}

}  // namespace

bool IsPlausible(const Request& request) {
  return request.magic == kMagic && request.call >= Call::kGreet &&
         request.call <= Call::kGetMany && request.count <= QS_MAX_KEYS &&
         request.bytes >= request.count * sizeof(uint32_t) &&
         request.bytes <= request.count * (sizeof(uint32_t) + kMostKeyBytes);
}

std::optional<Answer> AnswerRequest(const AttachedDatabases& databases,
                                    const AttachedDatabase*& database, const Request& request,
                                    std::string_view payload, absl::FunctionRef<bool()> wanted) {
  const std::optional<KeyList> keys = ParseKeys(request.count, payload);
  if (!keys || (request.call == Call::kGreet) != (database == nullptr)) return std::nullopt;
  std::optional<Answer> answer;
  if (request.call == Call::kGreet) {
    if (keys->size() == 1) answer = Greet(databases, database, keys->front(), request.owner);
  } else {
    Draft draft;
    if (request.call == Call::kPosition) {
      database->Refresh();
    } else if (const absl::Status status =
                   AnswerRead(database->core(), request, *keys, wanted, draft);
               !status.ok()) {
      draft.Fail(status);
    }
    // While a resync switches to new data, the read may have seen that data although the position
    // in the reply would still be the old one. So the reader is made to ask again.
    if (const ReadCache& cache = database->core().cache(); !cache.StillIs(cache.era())) {
      return std::nullopt;
    }
    database->Describe(draft.reply);
    answer = std::move(draft).Finish();
  }
  // A node that closes no longer knows where it stood. Its reader is to wait for a successor.
  if (database != nullptr && database->core().closed()) return std::nullopt;
  return answer;
}

}  // namespace qs::internal::attach
