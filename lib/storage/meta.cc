#include "lib/storage/meta.h"

#include <algorithm>

#include "lib/util/coding.h"

namespace qs::internal {
namespace {

template <typename T>
absl::StatusOr<T> Checked(const ByteReader& reader, const T& record) {
  if (!reader.finished()) return absl::DataLossError("damaged meta record");
  return record;
}

uint64_t Micros(absl::Duration duration) { return absl::ToInt64Microseconds(duration); }
absl::Duration ReadMicros(ByteReader& reader) {
  return absl::Microseconds(static_cast<int64_t>(reader.Varint()));
}

}  // namespace

absl::StatusOr<Head> Head::Decode(std::string_view encoded) {
  ByteReader in(encoded);
  return Checked(in, Head{in.Varint(), in.Varint(), in.Varint(), in.Varint(), in.Varint() != 0});
}

std::string Head::Encode() const {
  return Varints({index, hash, keys, logged_bytes, ready ? 1U : 0U});
}

absl::StatusOr<Watermarks> Watermarks::Decode(std::string_view encoded) {
  ByteReader in(encoded);
  return Checked(in, Watermarks{in.Varint(), in.Varint()});
}

std::string Watermarks::Encode() const { return Varints({expired, log_trimmed}); }

absl::StatusOr<LogStart> LogStart::Decode(std::string_view encoded) {
  ByteReader in(encoded);
  return Checked(in, LogStart{in.Varint(), static_cast<int64_t>(in.Varint())});
}

std::string LogStart::Encode() const {
  return Varints({trimmed, static_cast<uint64_t>(unix_micros)});
}

absl::StatusOr<SavedFreshness> SavedFreshness::Decode(std::string_view encoded) {
  ByteReader in(encoded);
  return Checked(in, SavedFreshness{absl::UnixEpoch() + ReadMicros(in), ReadMicros(in)});
}

std::string SavedFreshness::Encode() const {
  return Varints({Micros(wall - absl::UnixEpoch()), Micros(uptime)});
}

absl::Duration SavedFreshness::AgeAt(absl::Time wall_now, absl::Duration uptime_now) const {
  if (uptime_now >= uptime) return std::max(wall_now - wall, uptime_now - uptime);
  // The machine has restarted, so only the wall clock can tell, and it may visibly be wrong.
  return wall_now - wall >= uptime_now ? wall_now - wall : absl::InfiniteDuration();
}

std::string CommitTime::Key(Index index) { return kPrefix + LogKey(index); }

absl::StatusOr<CommitTime> CommitTime::Decode(std::string_view key, std::string_view value) {
  ByteReader in(value);
  return Checked(in, CommitTime{TrailingIndex(key), in.Varint(), absl::UnixEpoch() + ReadMicros(in),
                                in.Varint()});
}

std::string CommitTime::Encode() const {
  return Varints({after, Micros(time - absl::UnixEpoch()), logged_before});
}

// The log has a limit in bytes, and so in commits, while a week of history may span a billion. Far
// before the log's start a sample of the times is enough: history then expires a few writes late.
bool CommitTime::Expendable(const Watermarks& watermarks) const {
  constexpr Index kExactWrites = Index{1} << 20;
  constexpr Index kWritesPerSample = 256;
  if (index > watermarks.log_trimmed) return false;
  const bool sampled = index / kWritesPerSample != after / kWritesPerSample;
  return index <= watermarks.expired || (!sampled && watermarks.log_trimmed - index > kExactWrites);
}

Expiry Expiry::OfKey(std::string_view meta_key) {
  ByteReader in(meta_key);
  in.Fixed<uint8_t>();
  return {static_cast<int64_t>(in.Fixed<uint64_t>()), in.Rest()};
}

std::string Expiry::Key() const {
  std::string out(1, kPrefix);
  PutFixed(out, static_cast<uint64_t>(unix_micros));
  return out.append(key);
}

std::string ClockStep::Key(Index index) { return kPrefix + LogKey(index); }

std::string LogKey(Index index) {
  std::string key;
  PutFixed(key, index);
  return key;
}

std::string HistoryKey(std::string_view key, Index superseded) {
  std::string out;
  PutBytes(out, key);
  PutFixed(out, superseded);
  return out;
}

bool IsVersionOf(std::string_view history_key, std::string_view key) {
  return KeyOfVersion(history_key) == key;
}

std::string_view KeyOfVersion(std::string_view history_key) {
  return ByteReader(history_key).Bytes();
}

Index TrailingIndex(std::string_view key) {
  return ByteReader(key.substr(key.size() - std::min(key.size(), sizeof(Index)))).Fixed<Index>();
}

}  // namespace qs::internal
