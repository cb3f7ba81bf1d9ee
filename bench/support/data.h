// What the benchmarks store and look up: generated data, and data files.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace qs::bench {

struct Record {
  std::string key;
  std::string value;
  bool binary = false;  // The file gave it as base64.
};

// JSON Lines of {"key": ..., "value": ...} or {"key": ..., "value_base64": ...}. Of the lines with
// one key, the last wins. Like ReadTrace, it unpacks a file whose name ends in .zst.
std::vector<Record> ReadRecords(const std::string& path);

// One requested key a line. Returns the keys numbered from 0 in order of first appearance.
std::vector<uint64_t> ReadTrace(const std::string& path);

// 0 to count - 1, in an order that depends on `seed` alone.
std::vector<uint32_t> Shuffled(size_t count, uint64_t seed);

inline constexpr size_t kKeyBytes = 30;

// A key to look up, and the right answer. Flat, so that an array of them streams from memory.
struct alignas(32) Probe {
  std::array<char, kKeyBytes> bytes;
  bool present;

  std::string_view key() const { return {bytes.data(), bytes.size()}; }
};

// The distinct present keys among `probes`.
std::vector<std::string> PresentKeys(std::span<const Probe> probes);

// Records numbered in key order. A key is 30 bytes, 16 of them random hexadecimal digits. A value
// is random bytes, repeated so that it compresses by the factor `compression`.
struct Synthetic {
  size_t keys = 0;
  size_t value_bytes = 0;
  double compression = 2.5;
  uint64_t version = 0;  // Each gives the same keys other values.

  std::string Key(size_t number) const;
  Record At(size_t number) const;
  // The numbers in a random order, which has nothing to do with popularity.
  std::vector<uint32_t> LoadOrder() const;

  // Keys that are not stored, spread evenly between those that are.
  static std::vector<Probe> Absent(size_t count);
  // The `population` most popular keys, which lie anywhere: each once in a random order, and again.
  std::vector<Probe> Uniform(size_t count, size_t population) const;
  // Ten absent keys to one of the `population` most popular, chosen by Zipf's law (exponent 0.99).
  // Each `stream` draws afresh.
  std::vector<Probe> Mix(size_t count, size_t population, uint64_t stream = 0) const;
};

}  // namespace qs::bench
