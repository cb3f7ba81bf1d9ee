#include "serve/cache_routes.h"

#include <algorithm>
#include <optional>
#include <string_view>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_split.h"
#include "absl/time/clock.h"
#include "util/status.h"
#include "util/text.h"

namespace qs::program {
namespace {

constexpr std::string_view kFolder = "/v1/archive/";
constexpr std::string_view kCurrentPath = "/v1/archive/CURRENT";
constexpr absl::Duration kLongestPoll = absl::Seconds(60);

HttpResponse Failure(const absl::Status& status) {
  return absl::IsNotFound(status) ? TextResponse(404, Message(status)) : ErrorResponse(status);
}

// The same for every spelling of one archive's URL.
std::vector<std::string> PartsOf(const std::string& url) {
  std::vector<std::string> parts = absl::StrSplit(url, '/', absl::SkipEmpty());
  if (!parts.empty()) absl::AsciiStrToLower(&parts.front());
  return parts;
}

HttpResponse CurrentResponse(ArchiveCache::Current current) {
  HttpResponse response = BinaryResponse(std::move(current.bytes));
  response.Set("Cache-Control", "no-cache")
      .Set("Qs-Version", std::to_string(current.version))
      .Set("Last-Modified", HttpDate(absl::Now() - current.unchanged_for))
      .SetAge(current.age);
  return response;
}

}  // namespace

void CacheRoutes::Handle(const HttpRequest& request, HttpResponder respond) {
  const std::string_view route = request.path == kCurrentPath ? "archive_current" : "archive";
  const HttpResponder observed = [observer = observer_, route, start = absl::Now(),
                                  respond = std::move(respond)](HttpResponse response) {
    observer(route, response.status, absl::Now() - start);
    respond(std::move(response));
  };
  if (const absl::Status status = Route(request, observed); !status.ok()) observed(Failure(status));
}

absl::Status CacheRoutes::Route(const HttpRequest& request, const HttpResponder& respond) {
  std::string database(request.Parameter("db"));
  if (database.empty()) database = kDefaultDatabase;
  // First, so that a stranger does not learn which databases exist.
  QS_RETURN_IF_ERROR(
      access_->Check(request.Header("authorization"), request.peer_names, database, Right::kRead));
  if (const std::string url(request.Parameter("archive"));
      !url.empty() && PartsOf(url) != PartsOf(url_)) {
    return absl::NotFoundError("this cache serves another archive");
  }
  if (request.path == kCurrentPath) return Current(database, request, respond);
  if (!request.path.starts_with(kFolder)) {
    return absl::NotFoundError("unknown path; use /v1/archive/CURRENT or /v1/archive/OBJECT");
  }
  return Object({database, request.path.substr(kFolder.size())}, request, respond);
}

absl::Status CacheRoutes::Current(const std::string& database, const HttpRequest& request,
                                  const HttpResponder& respond) {
  QS_RETURN_IF_ERROR(request.AllowParameters({"db", "archive", "known", "timeout"}));
  absl::StatusOr<uint64_t> known = 0;
  absl::StatusOr<absl::Duration> timeout = absl::ZeroDuration();
  if (request.query.contains("known")) {
    known = ParseCount(request.Parameter("known"));
    timeout = kLongestPoll;
  }
  if (request.query.contains("timeout")) timeout = ParseDuration(request.Parameter("timeout"));
  QS_RETURN_IF_ERROR(Within("known", known.status()));
  QS_RETURN_IF_ERROR(Within("timeout", timeout.status()));
  cache_.GetCurrent(
      database, *known, std::min(*timeout, kLongestPoll),
      [respond](absl::StatusOr<ArchiveCache::Current> current) {
        respond(current.ok() ? CurrentResponse(*std::move(current)) : Failure(current.status()));
      });
  return absl::OkStatus();
}

absl::Status CacheRoutes::Object(ArchiveCache::Read read, const HttpRequest& request,
                                 const HttpResponder& respond) {
  QS_RETURN_IF_ERROR(request.AllowParameters({"db", "archive"}));
  QS_ASSIGN_OR_RETURN(const uint64_t size, cache_.SizeOf(read.database, read.object));
  const std::optional<ByteRange> range = ParseRange(request.Header("range"), size);
  const auto [begin, end] = range.value_or(ByteRange{0, size});
  if (begin >= end) {
    respond(HttpResponse().SetRange({}, size));
    return absl::OkStatus();
  }
  read.offset = begin;
  read.length = end - begin;
  read.store = !request.Lists("cache-control", "no-store");
  const auto done = [respond, range, size](absl::StatusOr<ArchiveCache::Bytes> got) {
    if (!got.ok()) return respond(Failure(got.status()));
    HttpResponse response = BinaryResponse(std::move(got->bytes));
    response.Set("Qs-Cache", got->hit ? "hit" : "miss").Set("Accept-Ranges", "bytes");
    if (range) response.SetRange(*range, size);
    respond(std::move(response));
  };
  readers_.Run([this, read = std::move(read), done] { cache_.Get(read, done); });
  return absl::OkStatus();
}

}  // namespace qs::program
