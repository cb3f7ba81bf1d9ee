// Making test data, reading it back, and waiting for conditions.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "qs/batch.h"
#include "qs/reader.h"

namespace qs::test {

// The timeout for what must happen. Only a failing test waits this long.
inline constexpr absl::Duration kPatience = absl::Seconds(30);

// Polls until `condition` holds. False if it does not within `timeout`.
bool Eventually(const std::function<bool()>& condition, absl::Duration timeout = kPatience);

// Bytes that do not compress, and text that does.
std::string RandomBytes(size_t size, uint64_t seed);
std::string Text(size_t size, uint64_t seed);

// `prefix` and six digits, so that keys sort as their numbers do.
std::string Key(std::string_view prefix, int number);

// Writes a batch of one change. Throws as Must does.
Index Put(Writer& writer, std::string_view key, std::string_view value);
Index Delete(Writer& writer, std::string_view key);

using Contents = std::map<std::string, Entry>;

// Reads a scan to its end. Keys out of order are an Internal error.
absl::StatusOr<Contents> Drain(Scanner& scanner);
absl::StatusOr<Contents> ScanAll(Reader& reader, const ScanOptions& options = {});

}  // namespace qs::test
