#include "serve/data_routes.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "absl/time/clock.h"
#include "formats/json.h"
#include "qs/front_end.h"
#include "serve/http_api.h"
#include "serve/read_routes.h"
#include "serve/scan_route.h"
#include "serve/write_routes.h"
#include "util/generation.h"
#include "util/status.h"
#include "util/text.h"

namespace qs::program {
namespace {

constexpr absl::Duration kLongestPoll = absl::Seconds(30);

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

// Answers from memory if it can. For a faulty request it returns false, and Handle gives the error.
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
  const auto read = route == "get" ? ReadKeyFromMemory : ReadFirstFromMemory;
  if (!read(memory, request, position, response)) return false;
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
    if (route == "scan") return ReadScanPage(database->node, database->snapshots, asked, options);
    if (route == "first") return ReadFirst(database->node, asked, options);
    return ReadKey(database->node, asked, options, missed);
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
  // AdmitWrite has checked this, but the token may have been revoked while the body arrived.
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
    // After a resync, destroying the last snapshot of the old data deletes that data's files. This
    // is too slow for the server's thread, so a worker does it.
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
