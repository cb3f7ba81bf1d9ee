// qs::ArchiveCache: serves ranges of objects from disk, and reads the missing chunks from the
// bucket.
#include <algorithm>
#include <atomic>
#include <deque>
#include <map>
#include <utility>

#include "lib/ext/archive/chunk_store.h"
#include "lib/ext/archive/current_copy.h"
#include "lib/util/check.h"
#include "lib/util/hash.h"
#include "lib/util/logging.h"
#include "lib/util/process.h"
#include "lib/util/runtime.h"
#include "lib/util/status.h"
#include "qs/archive_cache.h"

namespace qs::internal {
namespace {

constexpr uint64_t kCacheChunkBytes = uint64_t{128} << 10;
constexpr uint64_t kChunksPerFlight = (uint64_t{4} << 20) / kCacheChunkBytes;
constexpr int kMaxFlights = 16;
constexpr int kMaxDiskLookups = 4;
constexpr uint64_t kMaxWaitingBytes = uint64_t{2} << 30;

using Done = std::function<void(absl::StatusOr<ArchiveCache::Bytes>)>;
using Piece = std::shared_ptr<const std::string>;

struct Archived {
  std::string key_prefix;
  std::shared_ptr<Bucket> bucket;
  std::unique_ptr<CurrentCopy> current;
};

struct Object {
  const Archived* database = nullptr;
  std::string name;
  uint64_t size = 0;

  std::string KeyOf(uint64_t chunk) const {
    return fmt::format("{}{}/{}", database->key_prefix, name, chunk);
  }
};

// One call of Get.
struct Request {
  uint64_t begin = 0;
  uint64_t end = 0;
  Done done;
  std::map<uint64_t, Piece> pieces = {};
  size_t awaited = 0;  // Chunks.
  absl::Status status = {};

  void Finish(bool hit) const {
    if (!status.ok()) return done(status);
    ArchiveCache::Bytes result{"", hit};
    result.bytes.reserve(end - begin);
    for (const auto& [chunk, piece] : pieces) {
      const uint64_t start = chunk * kCacheChunkBytes;
      const uint64_t from = std::max(begin, start);
      result.bytes.append(*piece, from - start, end - from);
    }
    done(std::move(result));
  }
};

// One read of neighbouring chunks from the bucket, shared by all requests that need them
// (singleflight). It belongs to none of them, so it goes on if some leave.
struct Flight {
  Object object;
  uint64_t first = 0;
  uint64_t count = 0;
  bool store = false;
  std::vector<std::pair<std::shared_ptr<Request>, uint64_t>> waiters = {};  // With their chunk.
};

class DiskCache final : public ArchiveCache {
 public:
  DiskCache(const ArchiveCacheOptions& options, std::unique_ptr<ChunkStore> store,
            const std::map<std::string, std::shared_ptr<Bucket>>& buckets)
      : log_(options.log), store_(std::move(store)) {
    for (const auto& [name, bucket] : buckets) {
      const std::string prefix = fmt::format("{}/{}/", options.url, name);
      databases_[name] = {
          prefix, bucket,
          std::make_unique<CurrentCopy>(
              bucket, store_->folder(),
              fmt::format("{}{:016x}", ChunkStore::kCurrentPrefix, Hash(prefix)),
              options.poll_interval, [this, name = name](const absl::Status& status) {
                // A database may be configured before anything has published it.
                if (!absl::IsNotFound(status)) NoteBucket(Annotate(status, "polling " + name));
              })};
    }
  }

  ~DiskCache() override {
    cancellation_.Cancel();
    {
      MutexLock lock(mu_);
      while (workers_ > 0) idle_.Wait(mu_);
    }
    databases_.clear();
  }

  void GetCurrent(const std::string& database, uint64_t known, absl::Duration wait,
                  CurrentCopy::Done done) override {
    const absl::StatusOr<const Archived*> found = Find(database);
    if (!found.ok()) return done(found.status());
    (*found)->current->Get(known, wait, std::move(done));
  }

  void ReleaseLongPolls() override {
    for (const auto& [name, database] : databases_) database.current->ReleaseLongPolls();
  }

  absl::StatusOr<uint64_t> SizeOf(const std::string& database,
                                  const std::string& name) const override {
    QS_ASSIGN_OR_RETURN(const Object object, Find(database, name));
    return object.size;
  }

  void Get(const Read& read, Done done) override {
    const absl::StatusOr<Object> object = Find(read.database, read.object);
    if (!object.ok()) return done(object.status());
    if (read.offset >= object->size || read.length == 0) {
      return done(absl::OutOfRangeError(
          fmt::format("the range holds none of the object's {} bytes", object->size)));
    }
    const uint64_t end = read.offset + std::min(read.length, object->size - read.offset);
    const auto request = std::make_shared<Request>(Request{read.offset, end, std::move(done)});
    std::vector<uint64_t> missing;
    for (uint64_t chunk = read.offset / kCacheChunkBytes; chunk * kCacheChunkBytes < end; ++chunk) {
      missing.push_back(chunk);
    }
    // Looks again if a missing chunk has reached the disk meanwhile, but only a few times, since a
    // chunk that the store has may be unreadable.
    for (int looks = 1;; ++looks) {
      std::erase_if(missing, [&](uint64_t chunk) {
        std::optional<std::string> bytes = store_->Get(object->KeyOf(chunk));
        if (!bytes) return false;
        request->pieces[chunk] = std::make_shared<std::string>(*std::move(bytes));
        return true;
      });
      if (missing.empty()) {
        ++hits_;
        return request->Finish(/*hit=*/true);
      }
      if (Await(*object, missing, read.store, /*look_again=*/looks < kMaxDiskLookups, request))
        return;
    }
  }

  ArchiveCacheStats Stats() override {
    uint64_t long_polls = 0;
    for (const auto& [name, database] : databases_) long_polls += database.current->long_polls();
    return {hits_,         misses_,          bucket_reads_,
            bucket_bytes_, bucket_failures_, store_->used_bytes(),
            long_polls};
  }

 private:
  absl::StatusOr<const Archived*> Find(const std::string& database) const {
    const auto found = databases_.find(database);
    if (found != databases_.end()) return &found->second;
    return absl::NotFoundError("this cache has no database " + Quote(database));
  }

  // A name that parses has no slash, so it cannot lead to any other folder.
  absl::StatusOr<Object> Find(const std::string& database, const std::string& name) const {
    QS_ASSIGN_OR_RETURN(const Archived* archived, Find(database));
    const std::optional<ObjectId> id = ObjectId::Parse(name);
    if (id && id->kind != ObjectKind::kPin) return Object{archived, name, id->size};
    return absl::NotFoundError(Quote(name) + " is not the name of an immutable object");
  }

  // Joins or starts the flights of the missing chunks. With `look_again`, returns false instead
  // if one has meanwhile reached the disk.
  bool Await(const Object& object, const std::vector<uint64_t>& missing, bool store,
             bool look_again, const std::shared_ptr<Request>& request) {
    {
      MutexLock lock(mu_);
      for (const uint64_t chunk : missing) {
        const std::string key = object.KeyOf(chunk);
        if (look_again && !flights_.contains(key) && store_->Has(key)) return false;
      }
      ++misses_;
      if (waiting_bytes_ + (request->end - request->begin) <= kMaxWaitingBytes) {
        waiting_bytes_ += request->end - request->begin;
        request->awaited = missing.size();
        std::shared_ptr<Flight> open;
        for (const uint64_t chunk : missing) {
          std::shared_ptr<Flight>& flight = flights_[object.KeyOf(chunk)];
          if (flight == nullptr) {
            if (!open || open->first + open->count != chunk || open->count == kChunksPerFlight) {
              open = queue_.emplace_back(std::make_shared<Flight>(Flight{object, chunk}));
              AddWorker();
            }
            ++open->count;
            flight = open;
          }
          flight->store |= store;
          flight->waiters.emplace_back(request, chunk);
        }
        return true;
      }
    }
    request->done(absl::ResourceExhaustedError("too many reads are waiting for the bucket"));
    return true;
  }

  void AddWorker() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_) {
    if (workers_ == kMaxFlights) return;
    ++workers_;
    Runtime::System().RunSoon(Pool::kBackground, [this] {
      while (const std::shared_ptr<Flight> flight = NextFlight()) Complete(*flight, Fetch(*flight));
    });
  }

  // Null ends the worker.
  std::shared_ptr<Flight> NextFlight() {
    MutexLock lock(mu_);
    if (queue_.empty()) {
      --workers_;
      idle_.NotifyAll();
      return nullptr;
    }
    std::shared_ptr<Flight> flight = std::move(queue_.front());
    queue_.pop_front();
    return flight;
  }

  absl::StatusOr<std::vector<Piece>> Fetch(const Flight& flight) {
    const Object& object = flight.object;
    const uint64_t offset = flight.first * kCacheChunkBytes;
    const uint64_t length = std::min(flight.count * kCacheChunkBytes, object.size - offset);
    ++bucket_reads_;
    QS_ASSIGN_OR_RETURN(
        const Bucket::Object read,
        object.database->bucket->Get(object.name, {{offset, length}}, {cancellation_}));
    bucket_bytes_ += read.bytes.size();
    if (read.size != object.size || read.bytes.size() != length) {
      return absl::DataLossError(fmt::format("the bucket sent {} of {} bytes, not {} of {}",
                                             read.bytes.size(), read.size, length, object.size));
    }
    if (length == object.size) QS_RETURN_IF_ERROR(CheckObject(object.name, read.bytes));
    std::vector<Piece> pieces;
    for (uint64_t start = 0; start < length; start += kCacheChunkBytes) {
      pieces.push_back(std::make_shared<std::string>(read.bytes, start, kCacheChunkBytes));
    }
    return pieces;
  }

  void Complete(Flight& flight, const absl::StatusOr<std::vector<Piece>>& pieces) {
    if (!absl::IsNotFound(pieces.status())) {
      NoteBucket(Annotate(pieces.status(), "reading " + flight.object.name));
    }
    // The chunks are stored before the flight is removed, so a new request always finds one of the
    // two.
    bool store = false;
    {
      MutexLock lock(mu_);
      store = flight.store && pieces.ok();
    }
    for (uint64_t i = 0; store && i < flight.count; ++i) {
      Warn(store_->Put(flight.object.KeyOf(flight.first + i), *(*pieces)[i]));
    }
    std::vector<std::shared_ptr<Request>> finished;
    {
      MutexLock lock(mu_);
      for (uint64_t i = 0; i < flight.count; ++i) {
        flights_.erase(flight.object.KeyOf(flight.first + i));
      }
      for (const auto& [request, chunk] : flight.waiters) {
        request->status.Update(pieces.status());
        if (pieces.ok()) request->pieces[chunk] = (*pieces)[chunk - flight.first];
        QS_DCHECK(request->awaited > 0);
        if (--request->awaited > 0) continue;
        waiting_bytes_ -= request->end - request->begin;
        finished.push_back(request);
      }
    }
    for (const std::shared_ptr<Request>& request : finished) request->Finish(/*hit=*/false);
  }

  void NoteBucket(const absl::Status& status) {
    if (status.ok() || absl::IsCancelled(status)) return;
    ++bucket_failures_;
    Warn(status);
  }

  // An outage must not flood the log.
  void Warn(const absl::Status& status) {
    if (status.ok()) return;
    MutexLock lock(mu_);
    if (warnings_.Allow()) Log(log_, LogLevel::kWarning, Message(status));
  }

  const Logger log_;
  const std::unique_ptr<ChunkStore> store_;
  CancellationToken cancellation_;
  std::atomic<uint64_t> hits_ = 0;
  std::atomic<uint64_t> misses_ = 0;
  std::atomic<uint64_t> bucket_reads_ = 0;
  std::atomic<uint64_t> bucket_bytes_ = 0;
  std::atomic<uint64_t> bucket_failures_ = 0;

  Mutex mu_;  // A hit never takes it.
  CondVar idle_;
  std::map<std::string, std::shared_ptr<Flight>> flights_ ABSL_GUARDED_BY(mu_);  // By chunk.
  std::deque<std::shared_ptr<Flight>> queue_ ABSL_GUARDED_BY(mu_);
  int workers_ ABSL_GUARDED_BY(mu_) = 0;
  uint64_t waiting_bytes_ ABSL_GUARDED_BY(mu_) = 0;
  Throttle warnings_ ABSL_GUARDED_BY(mu_){absl::Seconds(10)};

  std::map<std::string, Archived> databases_;
};

// A forked child shares the cache's directory and its lock with its parent, and must leave them
// alone.
class ForkSafeCache final : public ArchiveCache {
 public:
  explicit ForkSafeCache(std::unique_ptr<ArchiveCache> cache) : cache_(std::move(cache)) {}
  ~ForkSafeCache() override { LeakIfAbandoned(cache_); }

  void GetCurrent(const std::string& database, uint64_t known, absl::Duration wait,
                  std::function<void(absl::StatusOr<Current>)> done) override {
    if (Abandoned()) return done(CheckProcess());
    cache_->GetCurrent(database, known, wait, std::move(done));
  }

  void ReleaseLongPolls() override {
    if (!Abandoned()) cache_->ReleaseLongPolls();
  }

  absl::StatusOr<uint64_t> SizeOf(const std::string& database,
                                  const std::string& object) const override {
    QS_RETURN_IF_ERROR(CheckProcess());
    return cache_->SizeOf(database, object);
  }

  void Get(const Read& read, std::function<void(absl::StatusOr<Bytes>)> done) override {
    if (Abandoned()) return done(CheckProcess());
    cache_->Get(read, std::move(done));
  }

  ArchiveCacheStats Stats() override { return Abandoned() ? ArchiveCacheStats() : cache_->Stats(); }

 private:
  std::unique_ptr<ArchiveCache> cache_;
};

absl::StatusOr<std::unique_ptr<ArchiveCache>> OpenCache(const ArchiveCacheOptions& options) {
  QS_RETURN_IF_ERROR(EnterProcess());
  if (options.poll_interval <= absl::ZeroDuration()) {
    return absl::InvalidArgumentError("poll_interval must be positive");
  }
  std::map<std::string, std::shared_ptr<Bucket>> buckets;
  for (const std::string& name : options.databases) {
    QS_ASSIGN_OR_RETURN(buckets[name], Bucket::Open(options.url, name));
  }
  QS_ASSIGN_OR_RETURN(auto store, ChunkStore::Open(options.dir, options.limit_bytes));
  return std::make_unique<ForkSafeCache>(
      std::make_unique<DiskCache>(options, std::move(store), buckets));
}

}  // namespace
}  // namespace qs::internal

absl::StatusOr<std::unique_ptr<qs::ArchiveCache>> qs::ArchiveCache::Open(
    const ArchiveCacheOptions& options) {
  return internal::OpenCache(options);
}
