#include "resp/queries.h"

#include <algorithm>
#include <span>

#include "absl/time/clock.h"
#include "util/generation.h"
#include "util/status.h"
#include "util/text.h"

namespace qs::program {
namespace {

using Arguments = std::span<const std::string_view>;

absl::Status AnswerValue(std::string_view key, Source& source, Reply& reply) {
  QS_ASSIGN_OR_RETURN(const std::optional<std::string_view> value, source.Value(key));
  value ? reply.Bulk(*value) : reply.Null();
  return absl::OkStatus();
}

absl::Status AnswerValues(Arguments keys, Source& source, Reply& reply) {
  reply.Array(keys.size());
  for (const std::string_view key : keys) {
    QS_RETURN_IF_ERROR(source.CheckRoom(reply));
    QS_RETURN_IF_ERROR(AnswerValue(key, source, reply));
  }
  return absl::OkStatus();
}

absl::Status AnswerType(std::string_view key, Source& source, Reply& reply) {
  QS_ASSIGN_OR_RETURN(const bool exists, source.Exists(key));
  reply.Simple(exists ? "string" : "none");
  return absl::OkStatus();
}

absl::StatusOr<int64_t> Length(std::string_view key, Source& source) {
  QS_ASSIGN_OR_RETURN(const std::optional<std::string_view> value, source.Value(key));
  return value ? static_cast<int64_t>(value->size()) : 0;
}

absl::StatusOr<int64_t> CountExisting(Arguments keys, Source& source) {
  int64_t count = 0;
  for (const std::string_view key : keys) {
    QS_ASSIGN_OR_RETURN(const bool exists, source.Exists(key));
    count += exists ? 1 : 0;
  }
  return count;
}

// A key whose time is up stays readable until the root deletes it, and so has 0 left.
absl::StatusOr<int64_t> TimeToLive(std::string_view key, absl::Duration unit, Source& source) {
  QS_ASSIGN_OR_RETURN(const std::optional<absl::Time> expiry, source.Expiry(key));
  if (!expiry) return -2;
  if (*expiry == absl::InfiniteFuture()) return -1;
  return std::max<int64_t>((*expiry - absl::Now() + unit / 2) / unit, 0);
}

template <typename Number>
absl::Status AnswerInteger(const absl::StatusOr<Number>& number, Reply& reply) {
  if (number.ok()) reply.Integer(static_cast<int64_t>(*number));
  return number.status();
}

absl::Status AnswerScan(Arguments arguments, Source& source, Reply& reply) {
  const absl::StatusOr<uint64_t> cursor = ParseCount(arguments[0]);
  if (!cursor.ok()) return Invalid("invalid cursor");
  ScanRequest request = {.cursor = *cursor};
  bool wants_strings = true;
  for (size_t i = 1; i < arguments.size(); i += 2) {
    if (i + 1 == arguments.size()) return Invalid("syntax error");
    const std::string_view value = arguments[i + 1];
    if (EqualsIgnoreCase(arguments[i], "match")) {
      if (value.size() > kMaxKeyBytes) return Invalid("the pattern is longer than any key");
      request.pattern = value;
    } else if (EqualsIgnoreCase(arguments[i], "count")) {
      const absl::StatusOr<uint64_t> count = ParseCount(value);
      if (!count.ok()) return Invalid("value is not an integer or out of range");
      if (*count == 0) return Invalid("syntax error");
      request.count = *count;
    } else if (EqualsIgnoreCase(arguments[i], "type")) {
      wants_strings = EqualsIgnoreCase(value, "string");
    } else {
      return Invalid("syntax error");
    }
  }
  ScanPage page;
  if (wants_strings) {
    QS_ASSIGN_OR_RETURN(page, source.Scan(request));
  }
  reply.Array(2);
  reply.Bulk(std::to_string(page.cursor));
  reply.Array(page.keys.size());
  for (const std::string& key : page.keys) reply.Bulk(key);
  return absl::OkStatus();
}

// "loading" is always 0, since clients would hold their commands back, unseen, until it is.
std::string Info(Arguments wanted, const Node* node) {
  std::string text;
  const auto add = [&](std::string_view section, std::string_view lines) {
    const auto names_it = [&](std::string_view name) {
      return EqualsIgnoreCase(name, section) || EqualsIgnoreCase(name, "all") ||
             EqualsIgnoreCase(name, "default") || EqualsIgnoreCase(name, "everything");
    };
    if (!wanted.empty() && std::ranges::none_of(wanted, names_it)) return;
    text += fmt::format("{}# {}\r\n{}", text.empty() ? "" : "\r\n", section, lines);
  };
  add("Server", fmt::format("redis_version:{}\r\nredis_mode:standalone\r\nqs_version:{}\r\n",
                            kRedisVersion, QS_VERSION));
  add("Persistence", "loading:0\r\n");
  if (node != nullptr) {
    const Position at = node->position();
    std::string lines = fmt::format(
        "role:{}\r\nqs_role:{}\r\nqs_ready:{:d}\r\nqs_index:{}\r\nqs_generation_id:{}\r\n",
        at.role == Role::kRoot ? "master" : "slave", RoleName(at.role), at.ready, at.index,
        Generation::Of(at).ToString());
    if (at.age != absl::InfiniteDuration()) {
      lines += fmt::format("qs_age_ms:{}\r\n", absl::ToInt64Milliseconds(at.age));
    }
    add("Replication", lines);
  }
  add("Cluster", "cluster_enabled:0\r\n");
  return text;
}

}  // namespace

absl::Status Source::CheckRoom(const Reply& reply) const {
  if (reply.size() <= max_reply_bytes) return absl::OkStatus();
  return absl::ResourceExhaustedError(fmt::format(
      "the reply would be larger than {}; ask for fewer keys at once", ExactSize(max_reply_bytes)));
}

absl::Status AnswerQuery(const Command& command, Source& source, Reply& reply) {
  const Arguments arguments = command.arguments;
  switch (command.verb) {
    case Verb::kGet:
      return AnswerValue(arguments[0], source, reply);
    case Verb::kMget:
      return AnswerValues(arguments, source, reply);
    case Verb::kStrlen:
      return AnswerInteger(Length(arguments[0], source), reply);
    case Verb::kExists:
      return AnswerInteger(CountExisting(arguments, source), reply);
    case Verb::kType:
      return AnswerType(arguments[0], source, reply);
    case Verb::kTtl:
      return AnswerInteger(TimeToLive(arguments[0], absl::Seconds(1), source), reply);
    case Verb::kPttl:
      return AnswerInteger(TimeToLive(arguments[0], absl::Milliseconds(1), source), reply);
    case Verb::kDbsize:
      return AnswerInteger(source.CountKeys(), reply);
    case Verb::kScan:
      return AnswerScan(arguments, source, reply);
    case Verb::kInfo:
      reply.Text(Info(arguments, source.node));
      return absl::OkStatus();
    default:  // PING and ECHO.
      arguments.empty() ? reply.Simple("PONG") : reply.Bulk(arguments[0]);
      return absl::OkStatus();
  }
}

void ReplaceWithError(const absl::Status& status, Reply& reply) {
  reply.Erase();
  reply.Error("ERR " + Message(status));
}

}  // namespace qs::program
