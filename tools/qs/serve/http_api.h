// What the routes of the HTTP API have in common.
#pragma once

#include <array>
#include <cstddef>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "http/message.h"
#include "qs/stats.h"
#include "qs/types.h"
#include "util/status.h"

namespace qs::program {

inline constexpr std::string_view kKeyPath = "/v1/kv/";

// `fallback` if the parameter is missing or empty.
template <typename T>
absl::StatusOr<T> Parameter(const HttpRequest& request, std::string_view name,
                            absl::StatusOr<T> (*parse)(std::string_view), T fallback) {
  if (request.Parameter(name).empty()) return fallback;
  absl::StatusOr<T> value = parse(request.Parameter(name));
  QS_RETURN_IF_ERROR(Within(name, value.status()));
  return value;
}

// True if the parameter is given, even with no value, unless that is "false" or "0".
bool Switch(const HttpRequest& request, std::string_view name);

// These two return views into `request`.
std::string_view DatabaseOf(const HttpRequest& request);
absl::StatusOr<std::string_view> KeyOf(const HttpRequest& request);

// Adds the headers that say where the node stands.
void Describe(const Position& position, HttpResponse& response);

// The ETag of a value, as it is stored or as it is once decoded.
class ValueTag {
 public:
  ValueTag(const StoredEntry& entry, bool compressed);

  std::string_view text() const { return {text_.data(), size_}; }

 private:
  std::array<char, 40> text_;
  size_t size_ = 0;
};

}  // namespace qs::program
