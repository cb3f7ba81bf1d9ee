#include "serve/scan_route.h"

#include <algorithm>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "formats/json.h"
#include "serve/http_api.h"
#include "util/status.h"
#include "util/text.h"

namespace qs::program {
namespace {

constexpr uint64_t kDefaultPageItems = 1000;
constexpr size_t kPageBytes = size_t{4} << 20;

// A request for one page of a scan.
struct PageRequest {
  ScanOptions options;
  std::optional<HeldSnapshots::Name> cursor = {};  // None for a scan's first page.
};

absl::StatusOr<HeldSnapshots::Name> ParseCursor(std::string_view text) {
  const size_t colon = std::min(text.find(':'), text.size());
  const absl::StatusOr<uint64_t> generation = ParseCount(text.substr(0, colon));
  const absl::StatusOr<Index> index = ParseCount(text.substr(std::min(colon + 1, text.size())));
  if (generation.ok() && index.ok()) return HeldSnapshots::Name{*generation, *index};
  return Invalid("cursor: {} is not one that a page's `next` gave", Quote(text));
}

absl::StatusOr<PageRequest> ToPageRequest(const HttpRequest& request) {
  QS_RETURN_IF_ERROR(request.AllowParameters(
      {"db", "prefix", "begin", "end", "limit", "keys_only", "reverse", "max_age", "cursor"}));
  PageRequest page = {{.prefix = std::string(request.Parameter("prefix")),
                       .begin = std::string(request.Parameter("begin")),
                       .end = std::string(request.Parameter("end")),
                       .keys_only = Switch(request, "keys_only"),
                       .reverse = Switch(request, "reverse")}};
  QS_ASSIGN_OR_RETURN(page.options.limit,
                      Parameter(request, "limit", ParseCount, kDefaultPageItems));
  if (page.options.limit == 0) return Invalid("limit: the least is 1");
  if (!request.Parameter("cursor").empty()) {
    QS_ASSIGN_OR_RETURN(page.cursor, ParseCursor(request.Parameter("cursor")));
  }
  return page;
}

// The URL of the page that starts at `key`, and is read from the snapshot `name`.
std::string NextPage(const HttpRequest& request, bool reverse, const std::string& key,
                     HeldSnapshots::Name name) {
  auto query = request.query;
  query[reverse ? "end" : "begin"] = reverse ? key + '\0' : key;
  query.erase("max_age");  // It applies to the beginning of the scan.
  query["cursor"] = fmt::format("{}:{}", name.generation_id, name.index);
  std::string target = "/v1/scan";
  char separator = '?';
  for (const auto& [parameter, value] : query) {
    target +=
        fmt::format("{}{}={}", std::exchange(separator, '&'), parameter, PercentEncode(value));
  }
  return target;
}

// A page is complete before any of it is sent, so a failed fetch is a 503, not a short list.
// OutOfRange if the data of the page's cursor is gone.
absl::StatusOr<HttpResponse> ReadPage(Node& node, HeldSnapshots& held, const HttpRequest& request,
                                      PageRequest page) {
  // Every page takes a snapshot of the current data, which also checks the node's age. If nothing
  // has been written since the first page, that serves a later one too, even on another node.
  Position position = node.position();
  QS_ASSIGN_OR_RETURN(std::shared_ptr<Snapshot> snapshot,
                      node.GetSnapshot({.max_age = page.options.read.max_age}));
  const HeldSnapshots::Name current = {position.generation_id, snapshot->index()};
  const HeldSnapshots::Name name = page.cursor.value_or(current);
  if (name != current) {
    snapshot = name.generation_id == current.generation_id ? held.Find(name) : nullptr;
    if (snapshot == nullptr) return absl::OutOfRangeError("this server does not hold that index");
    position.age = absl::InfiniteDuration();  // The node's age does not describe older data.
  }
  position.index = name.index;

  ScanOptions& options = page.options;
  const uint64_t limit = std::min<uint64_t>(options.limit, kPageBytes);
  options.limit = limit + 1;  // The extra one shows whether a next page exists.
  QS_ASSIGN_OR_RETURN(const auto scanner, snapshot->Scan(options));
  std::string items;
  std::optional<Item> item;
  for (uint64_t count = 0;; ++count) {
    QS_ASSIGN_OR_RETURN(item, scanner->Next());
    if (!item || count == limit || items.size() >= kPageBytes) break;
    items.append(count == 0 ? "" : ",").append(ItemJson(*item, options.keys_only).ToString());
  }
  // A snapshot does not tell its generation, so the node's must be the same before and after.
  if (node.position().generation_id != name.generation_id) {
    return absl::UnavailableError("the node's generation changed during the scan");
  }
  if (item) held.Hold(name, snapshot);
  const std::string next =
      item ? JsonString(NextPage(request, options.reverse, item->key, name)) : "null";
  HttpResponse response = JsonResponse(JsonObject()
                                           .Number("index", position.index)
                                           .Raw("items", "[" + items + "]")
                                           .Raw("next", next)
                                           .ToLine());
  Describe(position, response);
  return response;
}

}  // namespace

absl::StatusOr<HttpResponse> ReadScanPage(Node& node, HeldSnapshots& held,
                                          const HttpRequest& request, const ReadOptions& options) {
  QS_ASSIGN_OR_RETURN(PageRequest page, ToPageRequest(request));
  // The scan gets max_age too, since a held snapshot grows old even while the node is up to date.
  page.options.read = options;
  page.options.read.fill_cache = false;
  absl::StatusOr<HttpResponse> response = ReadPage(node, held, request, page);
  if (!page.cursor || !absl::IsOutOfRange(response.status())) return response;
  return TextResponse(
      410, fmt::format("the scan cannot go on at index {}: {}; start it again, or leave out "
                       "`cursor` to go on at the current index",
                       page.cursor->index, Message(response.status())));
}

}  // namespace qs::program
