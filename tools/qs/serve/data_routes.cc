#include "serve/data_routes.h"

#include <algorithm>
#include <utility>

#include "absl/time/clock.h"
#include "formats/json.h"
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
  if (path == "/v1/scan") return "scan";
  return path == "/v1/current" ? "current" : "unknown";
}

// `fallback` if the parameter is missing or empty.
template <typename T>
absl::StatusOr<T> Parameter(const HttpRequest& request, const std::string& name,
                            absl::StatusOr<T> (*parse)(std::string_view), T fallback) {
  if (request.Parameter(name).empty()) return fallback;
  absl::StatusOr<T> value = parse(request.Parameter(name));
  RETURN_IF_ERROR(Within(name, value.status()));
  return value;
}

void Describe(const Position& position, HttpResponse& response) {
  response.Set("Qs-Index", std::to_string(position.index))
      .Set("Qs-Generation", std::to_string(position.generation))
      .Set("Cache-Control", "no-cache")
      .SetAge(position.age);
}

absl::StatusOr<ReadOptions> ToReadOptions(const HttpRequest& request) {
  ReadOptions options;

  options.fill_cache =
      !request.Lists("cache-control", "no-store") && !request.Lists("cache-control", "no-cache");
  ASSIGN_OR_RETURN(options.max_age, Parameter(request, "max_age", ParseDuration, options.max_age));
  return options;
}

absl::StatusOr<std::string> ToKey(const HttpRequest& request) {
  RETURN_IF_ERROR(request.AllowParameters({"db", "key", "max_age"}));
  const std::string in_path = request.path.substr(std::min(request.path.size(), kKeyPath.size()));
  const std::string_view in_query = request.Parameter("key");
  if (in_path.empty() == in_query.empty()) {
    return Invalid("name one key, as /v1/kv/KEY or /v1/kv?key=KEY");
  }
  return in_path.empty() ? std::string(in_query) : in_path;
}

// `missed` says that an earlier try found no value here.
absl::StatusOr<HttpResponse> Get(Node& node, const HttpRequest& request, const std::string& key,
                                 const ReadOptions& options, bool missed) {
  // Taken first, so that the answer is at least as new as the index reported with it.
  Position position = node.position();
  ASSIGN_OR_RETURN(std::optional<StoredEntry> stored, node.GetStored(key, options));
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

  // A range always counts bytes of the value itself.
  const bool as_stored = stored->encoding == Encoding::kZstd &&
                         request.Lists("accept-encoding", "zstd") &&
                         request.Header("range").empty();
  // The checksum tells apart two generations' writes at one index.
  const std::string etag =
      fmt::format("\"{}-{:08x}{}\"", stored->index, stored->checksum, as_stored ? "-zstd" : "");
  if (as_stored) {
    response.Set("Content-Encoding", "zstd").body = std::move(stored->bytes);
  } else {
    ASSIGN_OR_RETURN(Entry entry, Decode(*std::move(stored)));
    response.body = std::move(entry.value);
  }
  ApplyConditionsAndRange(request, etag, response);
  return response;
}

absl::StatusOr<ScanOptions> ToScanOptions(const HttpRequest& request) {
  RETURN_IF_ERROR(
      request.AllowParameters({"db", "prefix", "begin", "end", "limit", "keys_only", "max_age"}));
  ScanOptions options = {.prefix = std::string(request.Parameter("prefix")),
                         .begin = std::string(request.Parameter("begin")),
                         .end = std::string(request.Parameter("end"))};
  ASSIGN_OR_RETURN(options.limit, Parameter(request, "limit", ParseCount, kDefaultPageItems));
  if (options.limit == 0) return Invalid("limit: the least is 1");
  const std::string_view keys_only = request.Parameter("keys_only");
  options.keys_only =
      request.query.contains("keys_only") && keys_only != "false" && keys_only != "0";
  ASSIGN_OR_RETURN(const ReadOptions read, ToReadOptions(request));
  options.read.max_age = read.max_age;
  return options;
}

std::string NextPage(const HttpRequest& request, const std::string& begin) {
  std::string target = "/v1/scan?begin=" + PercentEncode(begin);
  for (const auto& [name, value] : request.query) {
    if (name != "begin") target += fmt::format("&{}={}", name, PercentEncode(value));
  }
  return target;
}

// A page is complete before any of it is sent, so a failed fetch is a 503, not a short list.
absl::StatusOr<HttpResponse> Scan(Node& node, const HttpRequest& request, ScanOptions options) {
  const uint64_t limit = std::min<uint64_t>(options.limit, kPageBytes);
  options.limit = limit + 1;  // The extra one shows whether a next page exists.
  Position position = node.position();
  ASSIGN_OR_RETURN(const auto scanner, node.Scan(options));
  std::string items;
  std::string next = "null";
  for (uint64_t count = 0;; ++count) {
    ASSIGN_OR_RETURN(const std::optional<Item> item, scanner->Next());
    if (!item) break;
    if (count == limit || items.size() >= kPageBytes) {
      next = JsonString(NextPage(request, item->key));
      break;
    }
    items.append(count == 0 ? "" : ",").append(ItemJson(*item, options.keys_only).ToString());
  }
  position.index = scanner->index();
  HttpResponse response = JsonResponse(JsonObject()
                                           .Number("index", position.index)
                                           .Raw("items", "[" + items + "]")
                                           .Raw("next", next)
                                           .ToLine());
  Describe(position, response);
  return response;
}

absl::Status Current(Node& node, LongPolls& polls, const HttpRequest& request,
                     const HttpResponder& respond) {
  RETURN_IF_ERROR(request.AllowParameters({"db", "after", "generation", "timeout"}));
  ASSIGN_OR_RETURN(const Index after, Parameter(request, "after", ParseCount, Index{0}));
  ASSIGN_OR_RETURN(const uint64_t generation,
                   Parameter(request, "generation", ParseCount, node.position().generation));
  ASSIGN_OR_RETURN(absl::Duration timeout,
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

// As over gRPC. Stats cost more than a read, so only a root of unknown age is asked for them.
absl::Status CheckNotDeposed(Node& node) {
  const Position position = node.position();
  if (position.role != Role::kRoot || position.age != absl::InfiniteDuration()) {
    return absl::OkStatus();
  }
  ASSIGN_OR_RETURN(const NodeStats stats, node.Stats());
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
  for (const auto& [name, node] : nodes) polls_.try_emplace(name, *node);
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
  RETURN_IF_ERROR(
      access_->Check(request.Header("authorization"), request.peer_names, database, Right::kRead));
  if (route == "unknown") return Invalid("unknown path; use /v1/kv/KEY, /v1/scan or /v1/current");
  const auto found = nodes_.find(database);
  if (found == nodes_.end()) return Invalid("db: this server has no database {}", Quote(database));
  Node& node = *found->second;
  RETURN_IF_ERROR(CheckNotDeposed(node));

  if (route == "current") return Current(node, polls_.at(database), request, respond);
  if (route == "scan") {
    ASSIGN_OR_RETURN(ScanOptions options, ToScanOptions(request));
    const Read scan = [&node, request = std::move(request), options](absl::Duration timeout,
                                                                     bool) mutable {
      options.read.timeout = timeout;
      options.read.traceparent = request.Header("traceparent");
      return Scan(node, request, options);
    };
    RunRead(scan, respond);
    return absl::OkStatus();
  }
  ASSIGN_OR_RETURN(const std::string key, ToKey(request));
  ASSIGN_OR_RETURN(ReadOptions options, ToReadOptions(request));
  const Read get = [&node, request = std::move(request), key, options](absl::Duration timeout,
                                                                       bool retry) mutable {
    options.timeout = timeout;
    options.traceparent = request.Header("traceparent");  // It views this copy of the request.
    return Get(node, request, key, options, retry);
  };
  RunRead(get, respond);
  return absl::OkStatus();
}

// While replicas hang, misses take every patient thread. A read that needs no replica must not
// queue behind those, so each then gets a first try without waiting.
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
