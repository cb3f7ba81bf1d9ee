#include "serve/data_routes.h"

#include <algorithm>
#include <optional>
#include <utility>
#include <vector>

#include "absl/time/clock.h"
#include "formats/json.h"
#include "util/generation.h"
#include "util/status.h"
#include "util/text.h"

namespace qs::program {
namespace {

constexpr std::string_view kKeyPath = "/v1/kv/";
constexpr absl::Duration kLongestPoll = absl::Seconds(30);
constexpr uint64_t kDefaultPageItems = 1000;
constexpr size_t kPageBytes = size_t{4} << 20;

std::string_view RouteName(std::string_view path) {
  if (path == "/v1/kv" || path.starts_with(kKeyPath)) return "get";
  if (path == "/v1/first") return "first";
  if (path == "/v1/scan") return "scan";
  return path == "/v1/current" ? "current" : "unknown";
}

// `fallback` if the parameter is missing or empty.
template <typename T>
absl::StatusOr<T> Parameter(const HttpRequest& request, const std::string& name,
                            absl::StatusOr<T> (*parse)(std::string_view), T fallback) {
  if (request.Parameter(name).empty()) return fallback;
  absl::StatusOr<T> value = parse(request.Parameter(name));
  QS_RETURN_IF_ERROR(Within(name, value.status()));
  return value;
}

// True if the parameter is given, even with no value, unless that is "false" or "0".
bool Switch(const HttpRequest& request, const std::string& name) {
  const std::string_view value = request.Parameter(name);
  return request.query.contains(name) && value != "false" && value != "0";
}

void Describe(const Position& position, HttpResponse& response) {
  response.Set("Qs-Index", std::to_string(position.index))
      .Set("Qs-Generation", std::to_string(position.generation))
      .Set("Qs-Generation-Id", Generation::Of(position).ToString())
      .Set("Cache-Control", "no-cache")
      .SetAge(position.age);
}

absl::StatusOr<ReadOptions> ToReadOptions(const HttpRequest& request) {
  ReadOptions options;
  options.fill_cache =
      !request.Lists("cache-control", "no-store") && !request.Lists("cache-control", "no-cache");
  QS_ASSIGN_OR_RETURN(options.max_age,
                      Parameter(request, "max_age", ParseDuration, options.max_age));
  return options;
}

absl::StatusOr<std::string> ToKey(const HttpRequest& request) {
  QS_RETURN_IF_ERROR(request.AllowParameters({"db", "key", "max_age"}));
  const std::string in_path = request.path.substr(std::min(request.path.size(), kKeyPath.size()));
  const std::string_view in_query = request.Parameter("key");
  if (in_path.empty() == in_query.empty()) {
    return Invalid("name one key, as /v1/kv/KEY or /v1/kv?key=KEY");
  }
  return in_path.empty() ? std::string(in_query) : in_path;
}

// `missed` says that an earlier try timed out on a fetch, so this is a miss even if the value has
// arrived since.
absl::StatusOr<HttpResponse> Get(Node& node, const HttpRequest& request, const std::string& key,
                                 const ReadOptions& options, bool missed) {
  // Taken first, so that the answer is at least as new as the index reported with it.
  Position position = node.position();
  QS_ASSIGN_OR_RETURN(std::optional<StoredEntry> stored, node.GetStored(key, options));
  if (!stored) {
    HttpResponse absent = TextResponse(404, "the key is absent");
    Describe(position, absent.Set("Qs-Cache", "hit"));
    return absent;
  }
  position.index = std::max(position.index, stored->index);
  HttpResponse response = BinaryResponse("");
  Describe(position, response);
  response.Set("Qs-Write-Index", std::to_string(stored->index))
      .Set("Qs-Cache", stored->fetched || missed ? "miss" : "hit")
      .Set("Vary", "Accept-Encoding");

  // A Range header counts bytes of the decoded value, so such a request never gets it compressed.
  const bool as_stored = stored->encoding == Encoding::kZstd &&
                         request.Lists("accept-encoding", "zstd") &&
                         request.Header("range").empty();
  // The checksum tells apart two generations' writes at one index.
  const std::string etag =
      fmt::format("\"{}-{:08x}{}\"", stored->index, stored->checksum, as_stored ? "-zstd" : "");
  if (as_stored) {
    response.Set("Content-Encoding", "zstd").body = std::move(stored->bytes);
  } else {
    QS_ASSIGN_OR_RETURN(Entry entry, Decode(*std::move(stored)));
    response.body = std::move(entry.value);
  }
  ApplyConditionsAndRange(request, etag, response);
  return response;
}

// The keys are numbered, since proxies and client libraries may reorder a URL's parameters.
absl::StatusOr<std::vector<std::string>> ToKeys(const HttpRequest& request) {
  HttpRequest rest;
  rest.query = request.query;
  std::vector<std::string> keys;
  while (auto parameter = rest.query.extract(fmt::format("key{}", keys.size()))) {
    keys.push_back(std::move(parameter.mapped()));
  }
  const absl::Status known = rest.AllowParameters({"db", "max_age"});
  if (known.ok() && !keys.empty()) return keys;
  return Invalid("{}name the keys as key0, key1 and so on, without gaps",
                 known.ok() ? "" : Message(known) + "; ");
}

absl::StatusOr<HttpResponse> GetFirst(Node& node, const std::vector<std::string>& keys,
                                      const ReadOptions& options) {
  // Taken first, so that the answer is at least as new as the index reported with it.
  Position position = node.position();
  const std::vector<std::string_view> views(keys.begin(), keys.end());
  std::string value;
  QS_ASSIGN_OR_RETURN(const std::optional<Match> match, node.GetFirst(views, value, options));
  HttpResponse response =
      match ? BinaryResponse(std::move(value)) : TextResponse(404, "every key is absent");
  if (match) {
    position.index = std::max(position.index, match->index);
    response.Set("Qs-Match", std::to_string(match->position))
        .Set("Qs-Write-Index", std::to_string(match->index));
  }
  Describe(position, response);
  return response;
}

// A request for one page of a scan.
struct PageRequest {
  ScanOptions options;
  absl::Duration max_age = absl::InfiniteDuration();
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
  QS_ASSIGN_OR_RETURN(page.max_age, Parameter(request, "max_age", ParseDuration, page.max_age));
  if (!request.Parameter("cursor").empty()) {
    QS_ASSIGN_OR_RETURN(page.cursor, ParseCursor(request.Parameter("cursor")));
  }
  return page;
}

// The URL of the page that starts at `key`, and is read from the snapshot `name`.
std::string NextPage(const HttpRequest& request, bool reverse, const std::string& key,
                     HeldSnapshots::Name name) {
  std::map<std::string, std::string> query = request.query;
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
                      node.GetSnapshot({.max_age = page.max_age}));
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
  options.read.max_age = page.max_age;  // A held snapshot ages although the node does not.
  options.limit = limit + 1;            // The extra one shows whether a next page exists.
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

absl::StatusOr<HttpResponse> Scan(Node& node, HeldSnapshots& held, const HttpRequest& request,
                                  const PageRequest& page) {
  absl::StatusOr<HttpResponse> response = ReadPage(node, held, request, page);
  if (!page.cursor || !absl::IsOutOfRange(response.status())) return response;
  return TextResponse(
      410, fmt::format("the scan cannot go on at index {}: {}; start it again, or leave out "
                       "`cursor` to go on at the current index",
                       page.cursor->index, Message(response.status())));
}

absl::Status Current(Node& node, LongPolls& polls, const HttpRequest& request,
                     const HttpResponder& respond) {
  QS_RETURN_IF_ERROR(request.AllowParameters({"db", "after", "generation", "timeout"}));
  QS_ASSIGN_OR_RETURN(const Index after, Parameter(request, "after", ParseCount, Index{0}));
  QS_ASSIGN_OR_RETURN(
      const Generation generation,
      Parameter(request, "generation", Generation::Parse, Generation::Of(node.position())));
  QS_ASSIGN_OR_RETURN(absl::Duration timeout,
                      Parameter(request, "timeout", ParseDuration, kLongestPoll));
  if (request.Parameter("after").empty()) timeout = absl::ZeroDuration();
  polls.Add(after, generation, std::min(timeout, kLongestPoll),
            [respond](const Position& position) {
              HttpResponse response = JsonResponse(PositionJson(position).ToLine());
              Describe(position, response);
              respond(std::move(response));
            });
  return absl::OkStatus();
}

// A deposed root refuses reads, here as over gRPC. Only Stats tells that it has been deposed, and
// that costs more than a read. But a deposed root's age is unknown, so other nodes skip the call.
absl::Status CheckNotDeposed(Node& node) {
  const Position position = node.position();
  if (position.role != Role::kRoot || position.age != absl::InfiniteDuration()) {
    return absl::OkStatus();
  }
  QS_ASSIGN_OR_RETURN(const NodeStats stats, node.Stats());
  if (stats.deposed_by == 0) return absl::OkStatus();
  return absl::UnavailableError(
      fmt::format("this root was deposed by generation {}; use the new root", stats.deposed_by));
}

}  // namespace

DataRoutes::DataRoutes(const Nodes& nodes, std::unique_ptr<AccessPolicy> access,
                       absl::Duration read_timeout, RequestObserver observer)
    : nodes_(nodes),
      access_(std::move(access)),
      read_timeout_(read_timeout),
      observer_(std::move(observer)) {
  for (const auto& [name, node] : nodes) {
    polls_.try_emplace(name, *node);
    snapshots_.try_emplace(name);
  }
}

void DataRoutes::Handle(HttpRequest request, HttpResponder respond) {
  const std::string_view route = RouteName(request.path);
  const HttpResponder observed = [this, route, start = absl::Now(),
                                  respond = std::move(respond)](HttpResponse response) {
    observer_(route, response.status, absl::Now() - start);
    respond(std::move(response));
  };
  const absl::Status status = Route(route, std::move(request), observed);
  if (!status.ok()) observed(ErrorResponse(status));
}

absl::Status DataRoutes::Route(std::string_view route, HttpRequest request,
                               const HttpResponder& respond) {
  std::string database(request.Parameter("db"));
  if (database.empty()) database = kDefaultDatabase;
  // First, so that a stranger does not learn which databases exist.
  QS_RETURN_IF_ERROR(
      access_->Check(request.Header("authorization"), request.peer_names, database, Right::kRead));
  if (route == "unknown") {
    return Invalid("unknown path; use /v1/kv/KEY, /v1/first, /v1/scan or /v1/current");
  }
  const auto found = nodes_.find(database);
  if (found == nodes_.end()) return Invalid("db: this server has no database {}", Quote(database));
  Node& node = *found->second;
  QS_RETURN_IF_ERROR(CheckNotDeposed(node));

  if (route == "current") return Current(node, polls_.at(database), request, respond);
  if (route == "scan") {
    QS_ASSIGN_OR_RETURN(PageRequest page, ToPageRequest(request));
    const Read scan = [&node, &held = snapshots_.at(database), request = std::move(request), page](
                          absl::Duration timeout, bool) mutable {
      page.options.read.timeout = timeout;
      page.options.read.traceparent = request.Header("traceparent");
      return Scan(node, held, request, page);
    };
    RunRead(scan, respond);
    return absl::OkStatus();
  }
  QS_ASSIGN_OR_RETURN(ReadOptions options, ToReadOptions(request));
  if (route == "first") {
    QS_ASSIGN_OR_RETURN(const std::vector<std::string> keys, ToKeys(request));
    const Read first = [&node, request = std::move(request), keys, options](absl::Duration timeout,
                                                                            bool) mutable {
      options.timeout = timeout;
      options.traceparent = request.Header("traceparent");
      return GetFirst(node, keys, options);
    };
    RunRead(first, respond);
    return absl::OkStatus();
  }
  QS_ASSIGN_OR_RETURN(const std::string key, ToKey(request));
  const Read get = [&node, request = std::move(request), key, options](absl::Duration timeout,
                                                                       bool retry) mutable {
    options.timeout = timeout;
    options.traceparent = request.Header("traceparent");  // It views this copy of the request.
    return Get(node, request, key, options, retry);
  };
  RunRead(get, respond);
  return absl::OkStatus();
}

// While a proxy's replicas hang, reads that wait for a fetch fill the `patient_` pool. A read that
// needs no fetch must not queue behind them. So when that pool is full, each read is first tried on
// `prompt_` with a timeout of zero, and queues only if it turns out to need a fetch.
void DataRoutes::RunRead(const Read& read, const HttpResponder& respond) {
  const absl::Time deadline = absl::Now() + read_timeout_;
  const auto finish = [respond](absl::StatusOr<HttpResponse> response) {
    respond(response.ok() ? *std::move(response) : ErrorResponse(response.status()));
  };
  const auto run_patiently = [this, read, finish, deadline](bool retry) {
    patient_.Run(
        [=] { finish(read(std::max(deadline - absl::Now(), absl::ZeroDuration()), retry)); });
  };
  if (!patient_.full()) return run_patiently(false);
  prompt_.Run([=] {
    absl::StatusOr<HttpResponse> response = read(absl::ZeroDuration(), false);
    if (absl::IsDeadlineExceeded(response.status())) return run_patiently(true);
    finish(std::move(response));
  });
}

void DataRoutes::ReleaseLongPolls() {
  for (auto& [name, polls] : polls_) polls.Release();
}

size_t DataRoutes::HeldLongPolls(const std::string& database) { return polls_.at(database).held(); }

}  // namespace qs::program
