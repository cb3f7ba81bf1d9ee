#include "cli/moment.h"

#include "absl/time/clock.h"
#include "util/status.h"
#include "util/text.h"

namespace qs::program {

absl::StatusOr<Moment> ParseMoment(std::string_view text) {
  if (const absl::StatusOr<uint64_t> index = ParseCount(text); index.ok()) return Moment(*index);
  if (const absl::StatusOr<absl::Time> time = ParseTimestamp(text); time.ok()) return Moment(*time);
  if (const auto day = ParseTimestamp(fmt::format("{}T00:00:00Z", text)); day.ok()) {
    return Moment(*day);
  }
  if (ParseTimestamp(fmt::format("{}Z", text)).ok()) {
    return Invalid("{} has no time zone; add Z for UTC, or an offset such as +01:00", Quote(text));
  }
  constexpr std::string_view kAgo = "ago";
  const std::string_view span =
      text.substr(0, text.size() - (text.ends_with(kAgo) ? kAgo.size() : 0));
  if (const absl::StatusOr<absl::Duration> ago = ParseDuration(span); ago.ok()) {
    return Moment(absl::Now() - *ago);
  }
  return Invalid("{} is not an index, or a time such as 2030-01-31T09:30:00Z, 2030-01-31 or 2h",
                 Quote(text));
}

absl::StatusOr<Index> LastIndexUpTo(Reader& reader, const Moment& moment) {
  if (const Index* index = std::get_if<Index>(&moment)) return *index;
  const absl::Time time = std::get<absl::Time>(moment);
  // A time that was copied from the log comes from the root's clock, which may be a little ahead.
  if (time > absl::Now() + absl::Minutes(1)) return Invalid("{} is in the future", Timestamp(time));
  return reader.IndexAt(time);
}

absl::StatusOr<Index> FirstIndexFrom(Reader& reader, const Moment& moment) {
  if (const Index* index = std::get_if<Index>(&moment)) return *index;
  QS_ASSIGN_OR_RETURN(const Index before,
                      LastIndexUpTo(reader, std::get<absl::Time>(moment) - absl::Nanoseconds(1)));
  return before + 1;
}

}  // namespace qs::program
