#include "tests/campaign/keys.h"

#include <algorithm>

#include "absl/container/flat_hash_map.h"
#include "tests/support/data.h"

namespace qs::campaign {
namespace {

struct KeySpace {
  explicit KeySpace(size_t count) {
    for (const char* prefix : {"a/", "b/", "c/"}) {
      for (int i = 100; i < 200; ++i) {
        keys.push_back(prefix + std::to_string(i));
        keys.push_back(keys.back() + '\0');
      }
    }
    keys.emplace_back(kHeadKey);
    for (int i = 0; keys.size() < count; ++i) keys.push_back(test::Key("k/", i));
    for (const std::string& key : keys) numbers.emplace(key, numbers.size());
  }

  std::vector<std::string> keys;
  absl::flat_hash_map<std::string_view, size_t> numbers;
};

KeySpace& Space() {
  static KeySpace space(kBusyKeys);
  return space;
}

}  // namespace

const std::vector<std::string>& Keys() { return Space().keys; }

std::span<const std::string> KeysUnder(std::string_view prefix) {
  const auto first = std::lower_bound(Keys().begin(), Keys().end(), prefix);
  return {first, std::partition_point(first, Keys().end(), [&](const std::string& key) {
            return key.starts_with(prefix);
          })};
}

size_t NumberOf(std::string_view key) {
  const auto found = Space().numbers.find(key);
  return found != Space().numbers.end() ? found->second : Keys().size();
}

const std::string& PickKey(Dice& dice) {
  // The stride reaches every prefix and every kind of key, and starts at the head.
  if (dice.OneIn(2)) return Keys()[kBusyKeys - 1 - 37 * dice.Below(16)];
  return Keys()[dice.Below(Keys().size() > kBusyKeys && dice.OneIn(4) ? Keys().size() : kBusyKeys)];
}

std::string PickPrefix(Dice& dice) {
  const std::string& key = PickKey(dice);
  return key.substr(0, key > kHeadKey ? key.size() - 1 : 4);
}

KeyCount::KeyCount(size_t count) { Space() = KeySpace(count); }
KeyCount::~KeyCount() { Space() = KeySpace(kBusyKeys); }

}  // namespace qs::campaign
