// The ways in which a node's files are damaged.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <string>

#include "tests/campaign/dice.h"

namespace qs::campaign {

enum class Harm : uint8_t { kFlip, kCut, kDelete, kOlderCopy };
inline constexpr std::array kHarms = {Harm::kFlip, Harm::kCut, Harm::kDelete, Harm::kOlderCopy};

const char* NameOf(Harm harm);

// One file of each kind in a node's directory, such as "MANIFEST" or "table of log", by its path
// within it. The node may be running.
std::map<std::string, std::string> FilesByKind(const std::string& dir, Dice& dice);

// Whether a root must get over damage to this kind of file with all its data.
bool IsExpendable(const std::string& kind);

// Changes the file in place, as a disk would. `older` is the contents for kOlderCopy. Returns false
// if that changes nothing.
bool Damage(const std::string& path, Harm harm, Dice& dice, const std::string& older = "");

// Empty if the file is missing.
std::string ContentsOf(const std::string& path);

}  // namespace qs::campaign
