// The keys that the campaign reads and writes.
#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "tests/campaign/dice.h"

namespace qs::campaign {

// Every write sets it.
inline constexpr std::string_view kHeadKey = "head";
// So few that reads and writes collide. They come first, and end with the head.
inline constexpr size_t kBusyKeys = 601;

// In order. Some are never written, and some never deleted.
const std::vector<std::string>& Keys();
std::span<const std::string> KeysUnder(std::string_view prefix);
// Its place in Keys(), or Keys().size() if it has none.
size_t NumberOf(std::string_view key);

// Favours the busy keys, and a few of those most of all.
const std::string& PickKey(Dice& dice);
// A prefix of ten or twenty keys.
std::string PickPrefix(Dice& dice);
// Whether reading every key would hold a reader up for long.
inline bool HasManyKeys() { return Keys().size() > 3000; }

// While it lives, Keys() has `count` keys. Nothing may be using them when it is made or destroyed.
class KeyCount {
 public:
  explicit KeyCount(size_t count);
  KeyCount(const KeyCount&) = delete;
  KeyCount& operator=(const KeyCount&) = delete;
  ~KeyCount();
};

}  // namespace qs::campaign
