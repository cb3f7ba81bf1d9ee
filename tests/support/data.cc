#include "tests/support/data.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <random>
#include <utility>

#include "absl/time/clock.h"
#include "tests/support/status.h"

namespace qs::test {

bool Eventually(const std::function<bool()>& condition, absl::Duration timeout) {
  const absl::Time deadline = absl::Now() + timeout;
  while (!condition()) {
    if (absl::Now() > deadline) return false;
    absl::SleepFor(absl::Milliseconds(5));
  }
  return true;
}

std::string RandomBytes(size_t size, uint64_t seed) {
  std::mt19937_64 random(seed);
  std::string bytes(size, '\0');
  for (size_t at = 0; at < size; at += sizeof(uint64_t)) {
    const uint64_t word = random();
    std::memcpy(bytes.data() + at, &word, std::min(sizeof word, size - at));
  }
  return bytes;
}

std::string Text(size_t size, uint64_t seed) {
  static constexpr std::array kLines = {
      "allow tcp from the office to the build farm\n", "deny udp from anywhere to the printers\n",
      "route the images to the nearest cache\n", "redirect the old shop to the new shop\n"};
  std::mt19937_64 random(seed);
  std::string text = std::to_string(seed) + "\n";
  while (text.size() < size) text += kLines[random() % kLines.size()];
  text.resize(size);
  return text;
}

std::string Key(std::string_view prefix, int number) {
  return std::string(prefix) + std::to_string(1'000'000 + number).substr(1);
}

Index Put(Writer& writer, std::string_view key, std::string_view value) {
  return Must(writer.Write(Batch().Put(key, value)));
}

Index Delete(Writer& writer, std::string_view key) {
  return Must(writer.Write(Batch().Delete(key)));
}

absl::StatusOr<Contents> Drain(Scanner& scanner) {
  Contents contents;
  while (true) {
    absl::StatusOr<std::optional<Item>> next = scanner.Next();
    if (!next.ok()) return next.status();
    if (!next->has_value()) return contents;
    Item& item = **next;
    if (!contents.empty() && item.key <= contents.rbegin()->first) {
      return absl::InternalError("the scan is out of order at " + item.key);
    }
    contents.emplace_hint(contents.end(), std::move(item.key), std::move(item.entry));
  }
}

absl::StatusOr<Contents> ScanAll(Reader& reader, const ScanOptions& options) {
  absl::StatusOr<std::unique_ptr<Scanner>> scanner = reader.Scan(options);
  if (!scanner.ok()) return scanner.status();
  return Drain(**scanner);
}

}  // namespace qs::test
