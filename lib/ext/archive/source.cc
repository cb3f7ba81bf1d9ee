#include "lib/ext/archive/source.h"

#include <algorithm>
#include <utility>

#include "absl/strings/numbers.h"
#include "lib/ext/http/http_client.h"
#include "lib/rpc/server/token_file.h"
#include "lib/util/address.h"
#include "lib/util/hash.h"
#include "lib/util/logging.h"
#include "lib/util/runtime.h"
#include "lib/util/status.h"
#include "lib/util/test_point.h"

namespace qs::internal {
namespace {

constexpr absl::Duration kPollInterval = absl::Milliseconds(500);
constexpr absl::Duration kLongPoll = absl::Seconds(2);
constexpr absl::Duration kOldestCachedCurrent = absl::Seconds(5);
// The timeout for CURRENT when it can also be had elsewhere. Two of these fit in a follower's
// silence timeout.
constexpr absl::Duration kShortWait = absl::Seconds(1);
// The timeout for the bucket's CURRENT when the cache's copy is stale or behind.
constexpr absl::Duration kLongWait = absl::Seconds(10);
constexpr absl::Duration kFaultyCachePause = absl::Seconds(5);

// The publisher's clock may disagree with ours, so the time since CURRENT was written is the
// greater of what our clock and the bucket's say.
absl::StatusOr<ArchiveSource::Current> ToCurrent(std::string_view object,
                                                 absl::Duration unchanged_at_most) {
  QS_ASSIGN_OR_RETURN(Manifest manifest, Manifest::Unseal(object));
  const absl::Duration uptime = Runtime::System().Uptime();
  const absl::Duration age =
      manifest.AgeWhenWritten() +
      std::max(absl::AbsDuration(Runtime::System().Wall() - manifest.written_at),
               unchanged_at_most);
  return ArchiveSource::Current{std::move(manifest), uptime - age};
}

}  // namespace

class ArchiveSource::Cache {
 public:
  static absl::StatusOr<std::unique_ptr<Cache>> Open(const std::string& address,
                                                     const ArchiveSourceOptions& options) {
    QS_ASSIGN_OR_RETURN(const Address parsed, Address::Parse(address));
    const TlsOptions& tls = options.security.tls;
    QS_ASSIGN_OR_RETURN(auto tokens, TokenFile::OpenToSend(parsed, options.security));
    std::string host = parsed.is_unix() ? "localhost" : parsed.ToString();
    HttpOptions http{tls.ca_file, tls.cert_file, tls.key_file, parsed.path};
    http.stall_timeout = absl::Seconds(5);
    if (!tls.server_name.empty()) {
      if (!parsed.is_unix()) http.connect_to = host;
      host = tls.server_name;
    }
    return std::make_unique<Cache>(
        address, fmt::format("{}://{}/v1/archive/", tls.ca_file.empty() ? "http" : "https", host),
        std::move(http), std::move(tokens), options);
  }

  Cache(std::string address, std::string root, HttpOptions http, std::unique_ptr<TokenFile> tokens,
        const ArchiveSourceOptions& options)
      : address_(std::move(address)),
        root_(std::move(root)),
        subject_(
            fmt::format("db={}&archive={}", UrlEscape(options.database), UrlEscape(options.url))),
        log_(options.log),
        tokens_(std::move(tokens)),
        http_(std::move(http)) {}

  // Rendezvous hashing: the cache with the highest score serves a name, so losing a cache moves
  // only its own share of the names.
  uint64_t Score(const std::string& name) const { return Hash(name, Hash(address_)); }

  bool usable() const {
    MutexLock lock(mu_);
    return usable_at_.passed();
  }

  absl::StatusOr<std::string> Read(const ObjectId& id, const CancellationToken& cancellation) {
    constexpr int64_t kSlowestBytesPerSecond = 128 << 10;
    const std::string name = id.Name();
    const absl::Duration timeout =
        absl::Seconds(5 + static_cast<int64_t>(id.size) / kSlowestBytesPerSecond);
    const absl::StatusOr<HttpReply> reply = Get(name, "", id.size, timeout, cancellation);
    return NoteOutcome(reply.ok() ? UnsealObject(name, reply->body) : reply.status());
  }

  absl::StatusOr<Current> Poll(uint64_t known, const CancellationToken& cancellation) {
    const absl::Duration wait = known == 0 ? absl::ZeroDuration() : kLongPoll;
    const absl::StatusOr<HttpReply> reply =
        Get(kCurrent, fmt::format("&known={}&timeout={}", known, absl::FormatDuration(wait)),
            HttpCall().max_reply_bytes, wait + kShortWait, cancellation);
    absl::StatusOr<Current> current =
        NoteOutcome(reply.ok() ? ToCurrent(reply->body, reply->UnchangedAtMost()) : reply.status());
    int64_t age_millis = 0;
    if (current.ok() && absl::SimpleAtoi(reply->Header("qs-age-ms"), &age_millis) &&
        absl::Milliseconds(age_millis) <= kOldestCachedCurrent &&
        !absl::SimpleAtoi(reply->Header("qs-version"), &current->cached_version)) {
      current->cached_version = 0;
    }
    return current;
  }

 private:
  absl::StatusOr<HttpReply> Get(const std::string& name, const std::string& query,
                                uint64_t max_bytes, absl::Duration timeout,
                                const CancellationToken& cancellation) {
    HttpCall call{.url = fmt::format("{}{}?{}{}", root_, name, subject_, query),
                  .max_reply_bytes = max_bytes};
    if (const auto token = tokens_ ? tokens_->first() : std::nullopt) {
      call.headers = {"Authorization: Bearer " + *token};
    }
    QS_ASSIGN_OR_RETURN(HttpReply reply,
                        http_.Send(call, {cancellation, 1, Deadline::After(timeout)}));
    if (reply.status == 200) return reply;
    return absl::Status(
        reply.status == 404 ? absl::StatusCode::kNotFound : absl::StatusCode::kUnavailable,
        fmt::format("it answered {} {}", reply.status, Quote(reply.body)));
  }

  // After a fault the cache is left alone for a while, so that one that hangs costs little.
  template <typename T>
  absl::StatusOr<T> NoteOutcome(absl::StatusOr<T> result) {
    const absl::Status& status = result.status();
    if (absl::IsCancelled(status)) return result;
    MutexLock lock(mu_);
    if (!status.ok() && !absl::IsNotFound(status)) usable_at_ = Deadline::After(kFaultyCachePause);
    if (!status.ok() && warnings_.Allow()) {
      Log(log_, LogLevel::kWarning,
          Message(Annotate(status, "going round the archive cache " + address_)));
    }
    return result;
  }

  const std::string address_;
  const std::string root_;
  // Sent with every request, so that a cache of another archive answers 404.
  const std::string subject_;
  const Logger log_;
  const std::unique_ptr<TokenFile> tokens_;
  HttpClient http_;
  mutable Mutex mu_;
  Deadline usable_at_ ABSL_GUARDED_BY(mu_) = Deadline::Now();
  Throttle warnings_ ABSL_GUARDED_BY(mu_){absl::Minutes(1)};
};

ArchiveSource::ArchiveSource(std::string database, std::shared_ptr<Bucket> bucket)
    : database_(std::move(database)), bucket_(std::move(bucket)) {}

ArchiveSource::~ArchiveSource() = default;

absl::StatusOr<std::shared_ptr<ArchiveSource>> ArchiveSource::Open(
    const ArchiveSourceOptions& options) {
  QS_ASSIGN_OR_RETURN(auto bucket, Bucket::Open(options.url, options.database));
  std::shared_ptr<ArchiveSource> source(new ArchiveSource(options.database, std::move(bucket)));
  for (const std::string& address : options.caches) {
    QS_ASSIGN_OR_RETURN(source->caches_.emplace_back(), Cache::Open(address, options));
  }
  return source;
}

ArchiveSource::Cache* ArchiveSource::CacheFor(const std::string& name) const {
  const std::string key = database_ + "/" + name;
  Cache* best = nullptr;
  for (const std::unique_ptr<Cache>& cache : caches_) {
    if (cache->usable() && (best == nullptr || cache->Score(key) > best->Score(key))) {
      best = cache.get();
    }
  }
  return best;
}

absl::StatusOr<std::string> ArchiveSource::Read(const ObjectId& id,
                                                const CancellationToken& cancellation) {
  if (Cache* cache = CacheFor(id.Name())) {
    absl::StatusOr<std::string> contents = cache->Read(id, cancellation);
    if (contents.ok()) return contents;
    QS_TEST_POINT("a follower goes round the archive cache");
  }
  // One failure would waste all of a snapshot that has been copied.
  return ReadObject(*bucket_, id, {cancellation, 8});
}

absl::StatusOr<ArchiveSource::Current> ArchiveSource::PollBucket(const RetryPolicy& retry) {
  const absl::StatusOr<Bucket::Object> object = bucket_->Get(kCurrent, std::nullopt, retry);
  if (absl::IsNotFound(object.status())) {
    MutexLock lock(mu_);
    bucket_is_empty_ = true;
    return absl::UnavailableError("the archive has no database " + Quote(database_));
  }
  QS_RETURN_IF_ERROR(object.status());
  QS_ASSIGN_OR_RETURN(Current current, ToCurrent(object->bytes, object->unchanged_at_most));
  MutexLock lock(mu_);
  bucket_is_empty_ = false;
  from_bucket_ = current.manifest;
  return current;
}

absl::StatusOr<ArchiveSource::Current> ArchiveSource::Poll(const Current* last, Index own,
                                                           const CancellationToken& cancellation) {
  const uint64_t known = last == nullptr ? 0 : last->cached_version;
  if (last != nullptr) {
    // A cache that answers long polls at once must not make this spin.
    const absl::Duration pause = known == 0 ? kPollInterval : kPollInterval / 25;
    if (!cancellation.SleepUntil(Deadline::After(pause - last->asked_at.elapsed())))
      return ClosedError();
  }
  const Deadline asked_at = Deadline::Now();
  Cache* const cache = CacheFor(kCurrent);
  absl::StatusOr<Current> cached =
      cache != nullptr ? cache->Poll(known, cancellation) : absl::NotFoundError("no cache");
  if (cached.ok()) {
    cached->asked_at = asked_at;
    const Manifest& offer = cached->manifest;
    MutexLock lock(mu_);
    // The first poll always asks the bucket too. A cache may serve the same URL from another S3
    // server, and so hold another database.
    const bool first = !std::exchange(asked_bucket_, true);
    if (bucket_is_empty_ ||
        (from_bucket_ && offer.lineage.database != from_bucket_->lineage.database)) {
      cached = absl::NotFoundError("another database");
    } else if (!first && cached->cached_version != 0 && offer.index >= own &&
               (!from_bucket_ ||
                offer.lineage.generation() >= from_bucket_->lineage.generation())) {
      return cached;
    } else if (!first) {
      cached->cached_version = 0;
    }
  }

  // Until its first poll returns, a stream has no heartbeat to send.
  absl::Duration wait = absl::InfiniteDuration();
  if (cached.ok()) wait = last == nullptr && cached->manifest.index >= own ? kShortWait : kLongWait;
  absl::StatusOr<Current> direct = PollBucket({cancellation, 4, Deadline::After(wait)});
  if (!direct.ok()) {
    MutexLock lock(mu_);
    return cached.ok() && !bucket_is_empty_ ? cached : direct;  // An old copy is better than none.
  }
  direct->asked_at = asked_at;
  return direct;
}

}  // namespace qs::internal
