// The patterns of SCAN's MATCH, which have *, ?, [a-z], [^a-z] and \ as in Redis. Unlike fnmatch,
// these take any bytes.
#pragma once

#include <string>
#include <string_view>

namespace qs::program {

// Takes time in proportion to the product of the two sizes at worst.
bool GlobMatches(std::string_view pattern, std::string_view text);

// What every text that matches starts with.
std::string GlobPrefix(std::string_view pattern);

}  // namespace qs::program
