#include "lib/storage/record.h"

#include "lib/util/check.h"
#include "lib/util/coding.h"
#include "lib/util/hash.h"
#include "lib/util/read_meter.h"

namespace qs::internal {
namespace {

constexpr uint8_t kZstdFlag = 1;
constexpr uint8_t kValueFlag = 2;
constexpr uint8_t kExpiryFlag = 4;
constexpr uint8_t kAllFlags = kZstdFlag | kValueFlag | kExpiryFlag;

bool Fits(const ValueId& id, std::string_view bytes) {
  return id.encoding == Encoding::kRaw ? bytes.size() == id.length : bytes.size() < id.length;
}

}  // namespace

bool ValueId::Matches(std::string_view bytes) const {
  return Fits(*this, bytes) && Checksum(bytes) == checksum;
}

absl::StatusOr<Record> Record::Decode(std::string_view encoded) {
  ByteReader reader(encoded);
  Record record;
  record.id.index = reader.Varint();
  const auto flags = reader.Fixed<uint8_t>();
  const uint64_t length = reader.Varint();
  record.id.length = static_cast<uint32_t>(length);
  record.id.checksum = reader.Fixed<uint32_t>();
  record.id.encoding = (flags & kZstdFlag) != 0 ? Encoding::kZstd : Encoding::kRaw;
  if ((flags & kExpiryFlag) != 0) {
    record.expires_micros = static_cast<int64_t>(reader.Varint());
    if (record.expires_micros <= 0) return absl::DataLossError("damaged record");
  }
  if ((flags & kValueFlag) != 0) record.bytes = reader.Rest();
  if (!reader.finished() || record.id.index == 0 || flags > kAllFlags || length > kMaxValueBytes ||
      (record.bytes && !Fits(record.id, *record.bytes))) {
    return absl::DataLossError("damaged record");
  }
  return record;
}

void Record::AppendTo(std::string& out) const {
  PutVarint(out, id.index);
  PutFixed<uint8_t>(out, (id.encoding == Encoding::kZstd ? kZstdFlag : 0) |
                             (bytes ? kValueFlag : 0) | (expires_micros != 0 ? kExpiryFlag : 0));
  PutVarint(out, id.length);
  PutFixed(out, id.checksum);
  if (expires_micros != 0) PutVarint(out, expires_micros);
  if (bytes) out.append(*bytes);
}

std::string Record::Encode() const {
  std::string out;
  AppendTo(out);
  return out;
}

StoredEntry Record::ToEntry() const {
  QS_DCHECK(bytes.has_value());
  ReadMeter::ChargeAnswer(id.length);
  return {std::string(*bytes), id.index, id.encoding, id.length, id.checksum};
}

Lookup Lookup::Of(const Record& record) {
  Lookup found = record.bytes ? Lookup(record.ToEntry()) : Lookup(record.id);
  found.expires_micros_ = record.expires_micros;
  return found;
}

std::optional<ValueId> Lookup::id() const {
  if (const auto* value = std::get_if<StoredEntry>(&found_)) return ValueId::Of(*value);
  return absent() ? std::nullopt : std::optional(*reference());
}

std::optional<StoredEntry> Lookup::TakeEntry() {
  QS_DCHECK(reference() == nullptr);
  return absent() ? std::nullopt : std::optional(std::move(*value()));
}

uint64_t DigestTerm(std::string_view key, const Record& record) {
  return Hash(key, Hash(record.WithoutValue().Encode()));
}

}  // namespace qs::internal
