#include "serve/data_routes.h"

#include <algorithm>
#include <optional>
#include <utility>
#include <vector>

#include "absl/time/clock.h"
#include "formats/json.h"
#include "qs/front_end.h"
#include "serve/http_api.h"
#include "serve/write_routes.h"
#include "util/generation.h"
#include "util/status.h"
#include "util/text.h"

namespace qs::program {
namespace {

constexpr absl::Duration kLongestPoll = absl::Seconds(30);
constexpr uint64_t kDefaultPageItems = 1000;
constexpr size_t kPageBytes = size_t{4} << 20;

std::string_view RouteName(const HttpRequest& request) {
  const std::string_view path = request.path;
  if (path == "/v1/kv" || path.starts_with(kKeyPath)) {
    return request.method == "PUT" ? "put" : request.method == "DELETE" ? "delete" : "get";
  }
  for (const std::string_view name : {"first", "scan", "current", "watch", "batch"}) {
    if (path.starts_with("/v1/") && path.substr(4) == name) return name;
  }
  return "unknown";
}

absl::Status UnknownPath() {
  return Invalid(
      "unknown path; use /v1/kv/KEY, /v1/first, /v1/scan, /v1/current, /v1/watch or /v1/batch");
}

HttpResponse WrongMethod(std::string_view route) {
  const std::string_view allowed = route == "get"     ? "GET, HEAD, PUT, DELETE"
                                   : route == "batch" ? "POST"
                                                      : "GET, HEAD";
  return TextResponse(405, fmt::format("this path takes {}", allowed)).Set("Allow", allowed);
}

// Its `traceparent` is a view into `request`.
absl::StatusOr<ReadOptions> ToReadOptions(const HttpRequest& request) {
  ReadOptions options;
  options.fill_cache =
      !request.Lists("cache-control", "no-store") && !request.Lists("cache-control", "no-cache");
  options.traceparent = request.Header("traceparent");
  QS_ASSIGN_OR_RETURN(options.max_age,
                      Parameter(request, "max_age", ParseDuration, options.max_age));
  return options;
}

absl::StatusOr<std::string_view> ToKey(const HttpRequest& request) {
  QS_RETURN_IF_ERROR(request.AllowParameters({"db", "key", "max_age"}));
  return KeyOf(request);
}

// A Range header counts bytes of the decoded value, so such a request never gets it compressed.
bool TakesCompressed(const HttpRequest& request) {
  return request.Lists("accept-encoding", "zstd") && request.Header("range").empty();
}

// In the next three, `position` must have been taken before the read, so that the answer is at
// least as new as the index reported with it. They keep the buffers of `response`.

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

// Returns false if memory lacks the answer, or the request is wrong.
bool GetFromMemory(MemoryReader& memory, const HttpRequest& request, const Position& position,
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

// After a try that `missed`, this is a miss even if the value has arrived since.
absl::StatusOr<HttpResponse> Get(Node& node, const HttpRequest& request, const ReadOptions& options,
                                 bool missed) {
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

bool GetFirstFromMemory(MemoryReader& memory, const HttpRequest& request, const Position& position,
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

absl::StatusOr<HttpResponse> GetFirst(Node& node, const HttpRequest& request,
                                      const ReadOptions& options) {
  QS_ASSIGN_OR_RETURN(const std::vector<std::string_view> keys, ToKeys(request));
  const Position position = node.position();
  HttpResponse response;
  QS_ASSIGN_OR_RETURN(const std::optional<Match> match,
                      node.GetFirst(keys, response.body, options));
  SetFirst(match, position, response);
  return response;
}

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

absl::StatusOr<HttpResponse> Scan(Node& node, HeldSnapshots& held, const HttpRequest& request,
                                  const ReadOptions& options) {
  QS_ASSIGN_OR_RETURN(PageRequest page, ToPageRequest(request));
  // Its max_age is checked again there, since a held snapshot ages although the node does not.
  page.options.read = options;
  page.options.read.fill_cache = false;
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

}  // namespace

DataRoutes::DataRoutes(const Nodes& nodes, std::unique_ptr<AccessPolicy> access,
                       const Settings& settings, RequestObserver observer)
    : access_(std::move(access)),
      write_gate_(settings),
      observer_(std::move(observer)),
      reads_(settings.http_read_timeout) {
  for (const auto& [name, node] : nodes) {
    databases_.try_emplace(name, *node, settings.http_cursor_timeout);
  }
}

HttpHandlers DataRoutes::handlers() {
  return {.handle = std::bind_front(&DataRoutes::Handle, this),
          .try_answer = std::bind_front(&DataRoutes::TryAnswer, this),
          .admit_write = std::bind_front(&DataRoutes::AdmitWrite, this)};
}

// Whatever is wrong with a request is left for Handle to say.
bool DataRoutes::TryAnswer(const HttpRequest& request, HttpResponse& response) {
  const std::string_view route = RouteName(request);
  if (route != "get" && route != "first") return false;
  const absl::Time start = absl::Now();
  const absl::StatusOr<Database*> database = Find(request);
  const absl::StatusOr<ReadOptions> options = ToReadOptions(request);
  if (!database.ok() || !options.ok() || !CheckReader(request).ok()) return false;
  const Position position = (*database)->node.position();
  if (MayBeDeposed(position)) return false;
  MemoryReader memory((*database)->node, *options);
  if (!(route == "get" ? GetFromMemory : GetFirstFromMemory)(memory, request, position, response)) {
    return false;
  }
  observer_(route, response.status, absl::Now() - start);
  return true;
}

bool DataRoutes::AdmitWrite(const HttpRequest& request, HttpResponse& refusal) {
  const std::string_view route = RouteName(request);
  if (route == "unknown") {
    refusal = ErrorResponse(UnknownPath());
  } else if (route == "batch" ? request.method != "POST" : route != "put" && route != "delete") {
    refusal = WrongMethod(route);
  } else if (const absl::Status allowed = CheckWriter(request).status(); !allowed.ok()) {
    refusal = ErrorResponse(allowed);
  } else if (request.headers.Has("content-encoding") || request.headers.Has("content-range")) {
    refusal = TextResponse(415, "send the whole body, without Content-Encoding or Content-Range");
  } else if (route == "batch" && !request.Lists("content-type", "application/json")) {
    // A form cannot send this type, which stops even a browser too old to send Origin.
    refusal = TextResponse(415, "a batch needs the header Content-Type: application/json");
  } else {
    return true;
  }
  observer_(route, refusal.status, absl::ZeroDuration());
  return false;
}

void DataRoutes::Handle(HttpRequest request, HttpResponder respond) {
  const std::string_view route = RouteName(request);
  const HttpResponder observed = [this, route, start = absl::Now(),
                                  respond = std::move(respond)](HttpResponse response) {
    observer_(route, response.status, absl::Now() - start);
    respond(std::move(response));
  };
  const auto to_route = request.is_read() ? &DataRoutes::RouteRead : &DataRoutes::RouteWrite;
  const absl::Status status = (this->*to_route)(route, std::move(request), observed);
  if (!status.ok()) observed(ErrorResponse(status));
}

absl::Status DataRoutes::CheckReader(const HttpRequest& request) {
  return access_->Check(request.Header("authorization"), request.peer_names, DatabaseOf(request),
                        Right::kRead);
}

absl::StatusOr<Grant> DataRoutes::CheckWriter(const HttpRequest& request) {
  QS_RETURN_IF_ERROR(write_gate_.Check(request));
  return access_->CheckWriter(request.Header("authorization"), request.peer_names,
                              DatabaseOf(request));
}

// Report its error only after the check of access, so that a stranger does not learn which
// databases exist.
absl::StatusOr<DataRoutes::Database*> DataRoutes::Find(const HttpRequest& request) {
  const auto found = databases_.find(DatabaseOf(request));
  if (found != databases_.end()) return &found->second;
  return Invalid("db: this server has no database {}", Quote(DatabaseOf(request)));
}

absl::Status DataRoutes::RouteRead(std::string_view route, HttpRequest request,
                                   const HttpResponder& respond) {
  QS_RETURN_IF_ERROR(CheckReader(request));
  if (route == "unknown") return UnknownPath();
  if (route == "batch") {
    respond(WrongMethod(route));
    return absl::OkStatus();
  }
  QS_ASSIGN_OR_RETURN(Database* const database, Find(request));
  Node& node = database->node;
  QS_RETURN_IF_ERROR(CheckNotDeposed(node));

  if (route == "current") return Current(node, database->polls, request, respond);
  if (route == "watch") {
    QS_ASSIGN_OR_RETURN(HttpResponse response, watches_.Open(node, request, [this, &node, request] {
      QS_RETURN_IF_ERROR(CheckReader(request));
      return CheckNotDeposed(node);
    }));
    respond(std::move(response));
    return absl::OkStatus();
  }
  const auto read = [route, database](const HttpRequest& asked, const ReadOptions& options,
                                      bool missed) {
    if (route == "scan") return Scan(database->node, database->snapshots, asked, options);
    if (route == "first") return GetFirst(database->node, asked, options);
    return Get(database->node, asked, options, missed);
  };
  reads_.Run([request = std::move(request), read, respond](const ReadPool::Attempt& attempt) {
    absl::StatusOr<ReadOptions> options = ToReadOptions(request);
    if (options.ok()) options->timeout = TimeLeft(attempt.deadline);
    absl::StatusOr<HttpResponse> response =
        options.ok() ? read(request, *options, attempt.is_retry) : options.status();
    if (!attempt.is_last && absl::IsDeadlineExceeded(response.status())) return false;
    respond(response.ok() ? *std::move(response) : ErrorResponse(response.status()));
    return true;
  });
  return absl::OkStatus();
}

absl::Status DataRoutes::RouteWrite(std::string_view route, HttpRequest request,
                                    const HttpResponder& respond) {
  // Again, since the token may have been revoked while the body arrived.
  QS_ASSIGN_OR_RETURN(Grant grant, CheckWriter(request));
  QS_ASSIGN_OR_RETURN(Database* const database, Find(request));
  writes_.Run([route, database, grant = std::move(grant), request = std::move(request), respond] {
    respond((route == "batch" ? WriteBatch : WriteKey)(database->node, grant, request));
  });
  return absl::OkStatus();
}

void DataRoutes::Tick() {
  watches_.Tick();
  for (auto& [name, database] : databases_) {
    // The last snapshot of data that a resync has replaced deletes its files, which takes time.
    std::vector<std::shared_ptr<Snapshot>> unused = database.snapshots.TakeUnused();
    if (!unused.empty()) writes_.Run([unused = std::move(unused)]() mutable { unused.clear(); });
  }
}

void DataRoutes::ReleaseWaiters() {
  watches_.Release();
  for (auto& [name, database] : databases_) database.polls.Release();
}

size_t DataRoutes::HeldLongPolls(const std::string& database) {
  return databases_.at(database).polls.held();
}

}  // namespace qs::program
