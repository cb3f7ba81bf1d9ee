#include "bench/reads/data_set.h"

#include <algorithm>
#include <filesystem>
#include <memory>
#include <random>

#include "bench/support/measure.h"
#include "fmt/core.h"

namespace qs::bench {

Keys::Keys(size_t count, const std::function<std::string(size_t)>& key_at) {
  std::vector<size_t> ends;
  ends.reserve(count);
  for (size_t i = 0; i < count; ++i) {
    const std::string key = key_at(i);
    bytes_.insert(bytes_.end(), key.begin(), key.end());
    ends.push_back(bytes_.size());
  }
  views_.reserve(count);
  size_t begin = 0;
  for (const size_t end : ends) {
    views_.emplace_back(&bytes_[begin], end - begin);
    begin = end;
  }
}

DataSet DataSet::Generate(size_t keys) {
  const Synthetic data = {.keys = keys, .value_bytes = 290};
  const auto absent = std::make_shared<std::vector<Probe>>(Synthetic::Absent(kStreamKeys));
  return {fmt::format("{}-keys", keys),
          keys,
          [data](size_t i) { return data.At(i); },
          [data](size_t i) { return data.Key(i); },
          [absent](size_t i) { return std::string((*absent)[i % kStreamKeys].key()); },
          [data](uint64_t stream) {
            const std::vector<Probe> probes = data.Mix(kStreamKeys, data.keys, stream);
            return Keys(kStreamKeys, [&](size_t i) { return std::string(probes[i].key()); });
          }};
}

DataSet DataSet::Read(const std::string& file) {
  const auto records = std::make_shared<std::vector<Record>>(ReadRecords(file));
  std::ranges::sort(*records, {}, &Record::key);
  Require(!records->empty() && records->back().key < Large(0).key,
          file + " has no records, or a key that starts with the byte 255");
  const auto key = [records](size_t i) { return (*records)[i].key; };
  const auto order = std::make_shared<std::vector<uint32_t>>(Shuffled(records->size(), 1));
  const auto absent = [key, order](size_t i) {
    return fmt::format("{}\x01{}", key((*order)[i % order->size()]), i / order->size());
  };
  return {std::filesystem::path(file).filename(),
          records->size(),
          [records](size_t i) { return (*records)[i]; },
          key,
          absent,
          [key, absent, size = records->size()](uint64_t stream) {
            std::mt19937_64 random(stream);
            return Keys(kStreamKeys, [&](size_t i) {
              return random() % 11 == 0 ? key(random() % size) : absent(i);
            });
          }};
}

Record DataSet::Large(size_t number) {
  const Synthetic large = {.keys = kLargeValues, .value_bytes = kLargeValueBytes};
  return {fmt::format("{}large/{:02}", '\xff', number), large.At(number).value};
}

}  // namespace qs::bench
