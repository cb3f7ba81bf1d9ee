#include "serve/read_routes.h"

#include <algorithm>
#include <optional>
#include <string_view>
#include <utility>
#include <vector>

#include "serve/http_api.h"
#include "util/status.h"

namespace qs::program {
namespace {

absl::StatusOr<std::string_view> ToKey(const HttpRequest& request) {
  QS_RETURN_IF_ERROR(request.AllowParameters({"db", "key", "max_age"}));
  return KeyOf(request);
}

// A Range header counts bytes of the decoded value, so such a request never gets it compressed.
bool TakesCompressed(const HttpRequest& request) {
  return request.Lists("accept-encoding", "zstd") && request.Header("range").empty();
}

// The functions named Set... fill in `response` and reuse its buffers. Their `position` must have
// been taken before the read, so that the answer is at least as new as the index reported with it.

void SetAbsent(std::string_view line, const Position& position, HttpResponse& response) {
  response.status = 404;
  response.content_type = kTextType;
  response.body = line;
  Describe(position, response);
}

void SetFound(Index index, Position position, HttpResponse& response) {
  position.index = std::max(position.index, index);
  response.content_type = kBinaryType;
  Describe(position, response.Set("Qs-Write-Index", index));
}

// `entry` is null for an absent key. Its bytes must be decoded unless the request TakesCompressed.
void SetValue(const HttpRequest& request, const Position& position, StoredEntry* entry,
              HttpResponse& response) {
  response.Set("Qs-Cache", entry != nullptr && entry->fetched ? "miss" : "hit");
  if (entry == nullptr) return SetAbsent("the key is absent\n", position, response);
  SetFound(entry->index, position, response.Set("Vary", "Accept-Encoding"));
  const bool compressed = entry->encoding == Encoding::kZstd && TakesCompressed(request);
  if (compressed) response.Set("Content-Encoding", "zstd");
  response.body = std::move(entry->bytes);
  ApplyConditionsAndRange(request, ValueTag(*entry, compressed).text(), response);
}

// The keys are numbered, since proxies and client libraries may reorder a URL's parameters.
absl::StatusOr<std::vector<std::string_view>> ToKeys(const HttpRequest& request) {
  std::vector<std::string_view> keys;
  while (true) {
    const auto found = request.query.find(fmt::format("key{}", keys.size()));
    if (found == request.query.end()) break;
    keys.emplace_back(found->second);
  }
  const size_t others = request.query.count("db") + request.query.count("max_age");
  if (!keys.empty() && keys.size() + others == request.query.size()) return keys;
  return Invalid(
      "name the keys as key0, key1 and so on, without gaps; the only other parameters are db and "
      "max_age");
}

// The value of the match must be in the body already.
void SetFirst(const std::optional<Match>& match, const Position& position, HttpResponse& response) {
  if (!match) return SetAbsent("every key is absent\n", position, response);
  SetFound(match->index, position, response.Set("Qs-Match", match->position));
}

}  // namespace

bool ReadKeyFromMemory(MemoryReader& memory, const HttpRequest& request, const Position& position,
                       HttpResponse& response) {
  const absl::StatusOr<std::string_view> key = ToKey(request);
  if (!key.ok()) return false;
  StoredEntry entry = {.bytes = std::move(response.body)};
  const MemoryReader::Answer answer =
      TakesCompressed(request) ? memory.GetStored(*key, entry) : memory.Get(*key, entry);
  if (answer == MemoryReader::Answer::kUnknown) return false;
  const bool found = answer == MemoryReader::Answer::kFound;
  if (!found) response.body = std::move(entry.bytes);
  SetValue(request, position, found ? &entry : nullptr, response);
  return true;
}

absl::StatusOr<HttpResponse> ReadKey(Node& node, const HttpRequest& request,
                                     const ReadOptions& options, bool missed) {
  QS_ASSIGN_OR_RETURN(const std::string_view key, ToKey(request));
  const Position position = node.position();
  QS_ASSIGN_OR_RETURN(std::optional<StoredEntry> stored, node.GetStored(key, options));
  if (stored) stored->fetched |= missed;
  if (stored && stored->encoding != Encoding::kRaw && !TakesCompressed(request)) {
    QS_ASSIGN_OR_RETURN(Entry decoded, Decode(*stored));
    stored->bytes = std::move(decoded.value);
  }
  HttpResponse response;
  SetValue(request, position, stored ? &*stored : nullptr, response);
  return response;
}

bool ReadFirstFromMemory(MemoryReader& memory, const HttpRequest& request, const Position& position,
                         HttpResponse& response) {
  const absl::StatusOr<std::vector<std::string_view>> keys = ToKeys(request);
  if (!keys.ok()) return false;
  memory.PinIndex();
  StoredEntry entry = {.bytes = std::move(response.body)};
  std::optional<Match> match;
  for (size_t i = 0; i < keys->size() && !match; ++i) {
    const MemoryReader::Answer answer = memory.Get((*keys)[i], entry);
    if (answer == MemoryReader::Answer::kUnknown) return false;
    if (answer == MemoryReader::Answer::kFound) match = Match{i, entry.index};
  }
  response.body = std::move(entry.bytes);
  SetFirst(match, position, response);
  return true;
}

absl::StatusOr<HttpResponse> ReadFirst(Node& node, const HttpRequest& request,
                                       const ReadOptions& options) {
  QS_ASSIGN_OR_RETURN(const std::vector<std::string_view> keys, ToKeys(request));
  const Position position = node.position();
  HttpResponse response;
  QS_ASSIGN_OR_RETURN(const std::optional<Match> match,
                      node.GetFirst(keys, response.body, options));
  SetFirst(match, position, response);
  return response;
}

}  // namespace qs::program
