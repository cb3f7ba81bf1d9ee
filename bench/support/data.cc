#include "bench/support/data.h"

#include <zstd.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <functional>
#include <iterator>
#include <limits>
#include <map>
#include <memory>
#include <numeric>
#include <random>
#include <stdexcept>
#include <unordered_map>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "bench/support/measure.h"
#include "fmt/format.h"
#include "nlohmann/json.hpp"

namespace qs::bench {
namespace {

constexpr uint64_t kPopularitySeed = 1;
constexpr uint64_t kProbeSeed = 2;
constexpr uint64_t kLoadSeed = 3;

std::string Unpack(const std::string& packed, const std::string& path) {
  const std::unique_ptr<ZSTD_DCtx, decltype(&ZSTD_freeDCtx)> context(ZSTD_createDCtx(),
                                                                     ZSTD_freeDCtx);
  std::string text;
  std::string buffer(ZSTD_DStreamOutSize(), '\0');
  ZSTD_inBuffer in = {packed.data(), packed.size(), 0};
  for (size_t wanted = 1; wanted != 0 || in.pos < in.size;) {
    ZSTD_outBuffer out = {buffer.data(), buffer.size(), 0};
    wanted = ZSTD_decompressStream(context.get(), &out, &in);
    Require(ZSTD_isError(wanted) == 0, fmt::format("{}: {}", path, ZSTD_getErrorName(wanted)));
    Require(wanted == 0 || in.pos < in.size || out.pos > 0, path + " is cut short");
    text.append(buffer, 0, out.pos);
  }
  return text;
}

// Visits the lines that are not blank, and adds the file and line to what `visit` throws.
void ForEachLine(const std::string& path, const std::function<void(std::string)>& visit) {
  std::ifstream file(path, std::ios::binary);
  Require(file.is_open() && !std::filesystem::is_directory(path), "cannot read the file " + path);
  std::string text(std::istreambuf_iterator<char>(file), {});
  if (path.ends_with(".zst")) text = Unpack(text, path);
  Require(text.find('\0') == std::string::npos, path + " is not UTF-8 text");

  size_t number = 0;
  for (absl::string_view line : absl::StrSplit(absl::StripPrefix(text, "\xEF\xBB\xBF"), '\n')) {
    ++number;
    line = absl::StripAsciiWhitespace(line);
    try {
      Require(line.find('\r') == absl::string_view::npos, "lines must end in LF or CRLF, not CR");
      if (!line.empty()) visit(std::string(line));
    } catch (const std::exception& error) {
      throw std::runtime_error(fmt::format("{}, line {}: {}", path, number, error.what()));
    }
  }
}

// SplitMix64's finalizer. Unlike absl::Hash it is the same in every process, as kept data needs.
uint64_t Scramble(uint64_t x) {
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
  x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
  return x ^ (x >> 31);
}

Probe MakeProbe(uint64_t id, bool present) {
  Probe probe = {.bytes = {}, .present = present};
  fmt::format_to(probe.bytes.data(), "zone/{:016x}/settings", id);
  return probe;
}

// Each key has its own stretch of the 64-bit numbers, and a random even one within it.
Probe PresentProbe(size_t number, size_t keys) {
  const uint64_t stretch = std::numeric_limits<uint64_t>::max() / keys;
  return MakeProbe((number * stretch + Scramble(number) % stretch) & ~uint64_t{1}, true);
}

}  // namespace

std::vector<Record> ReadRecords(const std::string& path) {
  std::map<std::string, Record> by_key;
  ForEachLine(path, [&](const std::string& line) {
    const auto object = nlohmann::json::parse(line);
    Record record = {.key = object.at("key"), .value = {}, .binary = !object.contains("value")};
    if (record.binary) {
      Require(object.contains("value_base64"), "there is neither value nor value_base64");
      Require(absl::Base64Unescape(object.at("value_base64").get<std::string>(), &record.value),
              "value_base64 is not base64");
    } else {
      record.value = object.at("value");
    }
    Record& slot = by_key[record.key];
    slot = std::move(record);
  });
  Require(!by_key.empty(), path + " holds no records");
  std::vector<Record> records;
  records.reserve(by_key.size());
  for (auto& [key, record] : by_key) records.push_back(std::move(record));
  return records;
}

std::vector<uint64_t> ReadTrace(const std::string& path) {
  std::unordered_map<std::string, uint64_t> numbers;
  std::vector<uint64_t> trace;
  ForEachLine(path, [&](std::string key) {
    trace.push_back(numbers.try_emplace(std::move(key), numbers.size()).first->second);
  });
  Require(!trace.empty(), path + " holds no requests");
  return trace;
}

std::vector<uint32_t> Shuffled(size_t count, uint64_t seed) {
  std::vector<uint32_t> order(count);
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), std::mt19937_64(seed));
  return order;
}

std::vector<std::string> PresentKeys(std::span<const Probe> probes) {
  std::vector<std::string_view> keys;
  for (const Probe& probe : probes) {
    if (probe.present) keys.push_back(probe.key());
  }
  std::sort(keys.begin(), keys.end());
  return {keys.begin(), std::unique(keys.begin(), keys.end())};
}

std::string Synthetic::Key(size_t number) const {
  return std::string(PresentProbe(number, keys).key());
}

Record Synthetic::At(size_t number) const {
  std::string value(value_bytes, '\0');
  const auto random_bytes = static_cast<size_t>(std::ceil(Ratio(value_bytes, compression)));
  for (size_t at = 0; at < random_bytes; at += sizeof(uint64_t)) {
    const uint64_t word = Scramble(Scramble(number + 1) + Scramble(version) + at);
    std::memcpy(&value[at], &word, std::min(sizeof word, random_bytes - at));
  }
  for (size_t at = random_bytes; at < value_bytes; ++at) value[at] = value[at - random_bytes];
  return {.key = Key(number), .value = std::move(value)};
}

std::vector<uint32_t> Synthetic::LoadOrder() const { return Shuffled(keys, kLoadSeed); }

std::vector<Probe> Synthetic::Absent(size_t count) {
  std::mt19937_64 random(kProbeSeed);
  std::vector<Probe> probes(count);
  for (Probe& probe : probes) probe = MakeProbe(random() | 1, false);
  return probes;
}

std::vector<Probe> Synthetic::Uniform(size_t count, size_t population) const {
  std::mt19937_64 random(kProbeSeed);
  std::vector<uint32_t> popular = Shuffled(keys, kPopularitySeed);
  popular.resize(population);
  std::vector<Probe> probes(count);
  for (size_t i = 0; i < count; ++i) {
    if (i % population == 0) std::shuffle(popular.begin(), popular.end(), random);
    probes[i] = PresentProbe(popular[i % population], keys);
  }
  return probes;
}

std::vector<Probe> Synthetic::Mix(size_t count, size_t population, uint64_t stream) const {
  std::vector<double> weights(population);
  for (size_t rank = 0; rank < population; ++rank) weights[rank] = std::pow(rank + 1, -0.99);
  std::discrete_distribution<size_t> zipf(weights.begin(), weights.end());
  const std::vector<uint32_t> popular = Shuffled(keys, kPopularitySeed);
  std::mt19937_64 random(kProbeSeed + Scramble(stream));
  std::vector<Probe> probes(count);
  for (Probe& probe : probes) {
    probe = random() % 11 == 0 ? PresentProbe(popular[zipf(random)], keys)
                               : MakeProbe(random() | 1, false);
  }
  return probes;
}

}  // namespace qs::bench
