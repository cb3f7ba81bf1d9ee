// Generated or real records, and streams of keys to look up in them.
#pragma once

#include <cstddef>
#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "bench/support/data.h"

namespace qs::bench {

// Keys laid end to end, so that reading them in turn costs no cache miss of its own.
class Keys {
 public:
  // `key_at` gives the keys 0 to `count` - 1.
  Keys(size_t count, const std::function<std::string(size_t)>& key_at);
  Keys(const Keys&) = delete;
  Keys(Keys&&) = default;

  // Group number `i` of `size` keys. The numbers wrap around.
  std::span<const std::string_view> Group(size_t i, size_t size) const {
    return std::span(views_).subspan(i % (views_.size() / size) * size, size);
  }
  // Needs a count that is a power of two.
  std::string_view operator[](size_t i) const { return views_[i & (views_.size() - 1)]; }
  size_t size() const { return views_.size(); }

 private:
  std::vector<char> bytes_;
  std::vector<std::string_view> views_;
};

struct DataSet {
  static constexpr size_t kStreamKeys = size_t{1}
                                        << 21;  // With their records, beyond any CPU cache.
  static constexpr size_t kLargeValues = 64;
  static constexpr size_t kLargeValueBytes = size_t{32} << 10;

  static DataSet Generate(size_t keys);
  static DataSet Read(const std::string& file);
  // The large values that every store also holds. Their keys come after all others.
  static Record Large(size_t number);

  std::string name;
  size_t size = 0;
  std::function<Record(size_t)> at;           // In key order.
  std::function<std::string(size_t)> key;     // The same, without making the value.
  std::function<std::string(size_t)> absent;  // Keys that lie between the stored ones.
  std::function<Keys(uint64_t stream)> mix;   // Ten absent keys to one present.
};

}  // namespace qs::bench
