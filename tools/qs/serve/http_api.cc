#include "serve/http_api.h"

#include <algorithm>

#include "absl/strings/str_cat.h"

namespace qs::program {

bool Switch(const HttpRequest& request, std::string_view name) {
  const std::string_view value = request.Parameter(name);
  return request.query.contains(name) && value != "false" && value != "0";
}

std::string_view DatabaseOf(const HttpRequest& request) {
  const std::string_view name = request.Parameter("db");
  return name.empty() ? kDefaultDatabase : name;
}

absl::StatusOr<std::string_view> KeyOf(const HttpRequest& request) {
  const std::string_view path = request.path;
  const std::string_view in_path = path.substr(std::min(path.size(), kKeyPath.size()));
  const std::string_view in_query = request.Parameter("key");
  if (in_path.empty() == in_query.empty()) {
    return Invalid("name one key, as /v1/kv/KEY or /v1/kv?key=KEY");
  }
  return in_path.empty() ? in_query : in_path;
}

void Describe(const Position& position, HttpResponse& response) {
  // In one call, since this is on the path of every read.
  absl::StrAppend(&response.headers, "Qs-Index: ", position.index,
                  "\r\nQs-Generation: ", position.generation,
                  "\r\nQs-Generation-Id: ", position.generation, "-", position.generation_id,
                  "\r\nCache-Control: no-cache\r\n");
  response.SetAge(position.age);
}

// The checksum tells apart two generations' writes at one index.
ValueTag::ValueTag(const StoredEntry& entry, bool compressed) {
  const auto append = [this](const absl::AlphaNum& part) {
    size_ += part.Piece().copy(&text_[size_], part.size());
  };
  append("\"");
  append(entry.index);
  append("-");
  append(absl::Hex(entry.checksum, absl::kZeroPad8));
  append(compressed ? "-zstd\"" : "\"");
}

}  // namespace qs::program
