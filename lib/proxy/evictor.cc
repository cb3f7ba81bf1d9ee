#include "lib/proxy/evictor.h"

#include <algorithm>
#include <utility>

#include "lib/proxy/sliding_window.h"
#include "lib/util/hash.h"

namespace qs::internal {

uint64_t Evictor::FileBytes(const CacheOptions& options) {
  return std::clamp<uint64_t>(options.hard_limit_bytes / 32, 64 << 10, 16 << 20);
}

Evictor::Evictor(Core& core, CacheOptions options, std::unique_ptr<RecencyTracker> tracker)
    : core_(core),
      options_(std::move(options)),
      tracker_(std::move(tracker)),
      eviction_(core, "evicting", [this](MaintenanceMode mode) { return EnforceLimits(mode); }),
      saving_(core, "saving the tracker",
              [this](MaintenanceMode mode) { return SaveTracker(mode); }) {}

void Evictor::Start() {
  const absl::StatusOr<std::shared_ptr<Database>> database = core_.db().Current();
  if (!database.ok()) return;
  const Directory& directory = (*database)->directory();
  tracker_path_ = directory.path() + "/tracker.hint";  // Outside the data, to outlast a resync.
  if (const auto saved = directory.LoadHint(tracker_path_)) tracker_->Load(*saved);
  saved_hash_ = Hash(tracker_->Save(0));
  UpdateLimits(**database);
  eviction_.Request();
  saving_.Request();
}

void Evictor::Stop() {
  eviction_.Stop();
  saving_.Stop();
  SaveTracker(MaintenanceMode::kDue).IgnoreError();
}

void Evictor::Report(NodeStats& stats) {
  stats.values_not_stored = not_stored_;
  stats.evictions = evictions_;
  stats.eviction_passes = passes_;
}

bool Evictor::IsPinned(std::string_view key) const {
  return std::ranges::any_of(options_.pinned_prefixes,
                             [key](const std::string& prefix) { return key.starts_with(prefix); });
}

bool Evictor::Fits(uint64_t bytes, uint64_t used_bytes, uint64_t limit) {
  if (used_bytes + bytes <= limit) return true;
  if (bytes <= limit && refused_bytes_.exchange(bytes) == 0) eviction_.Request();
  return false;
}

bool Evictor::CouldFit(uint64_t bytes) {
  if (bytes <= hard_) return true;
  ++not_stored_;
  return false;
}

bool Evictor::HasRoomForPinned(uint64_t bytes, uint64_t used_bytes) {
  // Counted first, so that the pass which the refusal asks for makes room for it.
  if (used_bytes + bytes > hard_ && bytes <= hard_) refused_pinned_bytes_ += bytes;
  return Fits(bytes, used_bytes, hard_);
}

bool Evictor::Admit(std::string_view key, uint64_t bytes, uint64_t used_bytes, bool priority) {
  const bool pinned = IsPinned(key);
  if (!Fits(bytes, used_bytes, pinned || priority ? hard_ : ceiling_)) {
    ++not_stored_;
    if (pinned) ++pinned_losses_;
    return false;
  }
  // Eviction runs when the soft limit is passed, and after each file's worth of new values.
  const uint64_t step = FileBytes(options_);
  const uint64_t admitted = admitted_bytes_.fetch_add(bytes);
  if ((admitted == 0 && used_bytes + bytes > soft_) ||
      (used_bytes <= soft_ && used_bytes + bytes > soft_) ||
      admitted / step != (admitted + bytes) / step) {
    eviction_.Request();
  }
  return true;
}

bool Evictor::AdmitFetched(std::string_view key, uint64_t bytes, const Database& database,
                           uint64_t pending_bytes) {
  // While values are being flushed they are on disk twice, in the write-ahead log and in a table.
  // So unflushed values count double, except for the part that fits above the ceiling.
  const uint64_t covered = std::max<uint64_t>(options_.hard_limit_bytes / 8, 1 << 20);
  const uint64_t unflushed = IsPinned(key) ? 0 : database.unflushed_value_bytes() + pending_bytes;
  return Admit(key, bytes,
               database.value_bytes() + pending_bytes + unflushed - std::min(unflushed, covered),
               /*priority=*/false);
}

Evictor::Limits Evictor::UpdateLimits(const Database& database) {
  Limits limits{options_.soft_limit_bytes, options_.hard_limit_bytes};
  if (const absl::StatusOr<Directory::Space> space = database.directory().space(); space.ok()) {
    const uint64_t floor = options_.min_free_disk_bytes.value_or(
        std::min(space->capacity_bytes / 20, uint64_t{1} << 30));
    const uint64_t room = database.value_bytes() + space->free_bytes;
    limits.soft = std::min(limits.soft, room - std::min(room, floor));
    limits.hard = std::min(limits.hard, room - std::min(room, floor / 2));
  }
  soft_ = limits.soft;
  ceiling_ = limits.ceiling();
  hard_ = limits.hard;
  return limits;
}

absl::Status Evictor::EnforceLimits(MaintenanceMode mode) {
  QS_ASSIGN_OR_RETURN(const std::shared_ptr<Database> database, core_.db().Current());
  if (evict_all_.exchange(false)) {
    QS_RETURN_IF_ERROR(database->Flush());
    absl::Status status = database->Evict([this](std::string_view /*key*/, const ValueId& /*id*/) {
      ++evictions_;
      return true;
    });
    ++pinned_losses_;
    return status;
  }

  if (mode == MaintenanceMode::kEverything) {
    // Evicts nothing, but frees the values that were overwritten or deleted.
    QS_RETURN_IF_ERROR(database->Evict(nullptr));
  }

  // A pass can only estimate how much disk it will free, so it may fall short and need another.
  // After a few, the rest is left to the next run.
  constexpr int kMaxPasses = 4;
  for (int pass = 0; pass < kMaxPasses; ++pass) {
    admitted_bytes_ = 0;
    database->MeasureValues();
    const Limits limits = UpdateLimits(*database);
    // After a pass that freed nothing, the next waits a while, unless a value is newly refused.
    const bool resting = mode == MaintenanceMode::kPaced && !rest_until_.passed() &&
                         (refused_bytes_ == 0 || no_progress_in_.at_hard_limit);
    const uint64_t pinned_waiting = resting ? 0 : refused_pinned_bytes_.exchange(0);
    const uint64_t refused = resting ? 0 : std::max(refused_bytes_.exchange(0), pinned_waiting);
    const bool over = !resting && (database->value_bytes() > limits.soft || refused > 0);
    // Values take their full size in the write-ahead log, so flushing may be all that is needed.
    if (database->unflushed_value_bytes() > (over ? 0 : FileBytes(options_))) {
      QS_RETURN_IF_ERROR(database->Flush());
    }
    const uint64_t used = database->value_bytes();
    // A pass that freed nothing is not repeated in the same state. Whether a value has been refused
    // is part of that state, because a pass evicts more after a refusal.
    const CacheState state{used, database->window_start(),
                           refused > 0 && used + refused > limits.ceiling()};
    if (!over || (used <= limits.soft && !state.at_hard_limit) || state == no_progress_in_) break;

    const Deadline start = Deadline::Now();
    QS_ASSIGN_OR_RETURN(const bool compacted, Pass(*database, limits, refused, pinned_waiting));
    if (!compacted || database->value_bytes() == used) {
      no_progress_in_ = state;
      rest_until_ = Deadline::After(std::max(4 * start.elapsed(), absl::Milliseconds(400)));
      break;
    }
    no_progress_in_ = {};
  }
  return absl::OkStatus();
}

absl::StatusOr<bool> Evictor::Pass(Database& database, const Limits& limits, uint64_t refused_bytes,
                                   uint64_t pinned_waiting_bytes) {
  // Not value_bytes(), which counts a commit that overlapped the last flush twice. That would make
  // every value look larger, and evict too many.
  const double used =
      std::max(static_cast<double>(database.engine().TableBytes(Column::kValues)), 1.0);
  SlidingWindow window{database.window_start()};
  EvictionBudget budget{
      .soft_limit = static_cast<double>(limits.soft),
      .hard_limit = static_cast<double>(limits.hard),
      // Fetched values are refused at the ceiling, so after a refusal that counts as full.
      .full = static_cast<double>(refused_bytes > 0 ? limits.ceiling() : limits.hard),
      .waiting = static_cast<double>(refused_bytes),
      .pinned_waiting = static_cast<double>(pinned_waiting_bytes)};
  const auto describe = [&](std::string_view key, Index index) {
    const uint64_t hash = Hash(key);
    return CachedValue{hash, index,
                       IsPinned(key) ? Tier::kPinned : window.TierOf(index, WasRead(hash))};
  };

  EvictionPlan plan(*tracker_);
  {
    Engine::Iterator it = database.engine().NewIterator(Column::kValues, nullptr, /*bulk=*/true);
    window.replicated = replicas_index_(/*refresh=*/false);
    // A fast import can fill the cache between two of the regular probes of the replicas.
    if (static_cast<double>(database.value_bytes()) + budget.waiting > budget.full &&
        window.replicated < database.index()) {
      window.replicated = replicas_index_(/*refresh=*/true);
    }
    for (it.Seek(""); it.valid(); it.Next()) {
      if (core_.closed()) return ClosedError();
      QS_ASSIGN_OR_RETURN(const Record record, Record::Decode(it.value()));
      const CachedValue value = describe(it.key(), record.id.index);
      const size_t bytes = it.key().size() + it.value().size();
      plan.Count(value, bytes);
      if (value.tier != Tier::kPinned && window.Contains(value.index) && !WasRead(value.hash)) {
        budget.unread_in_window += static_cast<double>(bytes);
      }
    }
    QS_RETURN_IF_ERROR(it.status());
  }
  values_held_ = plan.values();

  // The plan counts bytes before compression, and the files also hold overwritten values, which
  // the compaction frees without evicting anything.
  budget.disk_per_byte = std::min(disk_per_byte_, used / std::max(plan.bytes(), 1.0));
  const double kept = EvictAroundWindow(budget, plan);
  const double needed = std::max(used - budget.soft_limit, 1.0);
  if (used - kept * budget.disk_per_byte < std::min(needed, used / 32)) return false;

  // RocksDB calls this compaction filter for each value as it rewrites the files.
  const uint64_t losses = pinned_losses_;
  const absl::Status status = database.Evict([&](std::string_view key, const ValueId& id) {
    const CachedValue value = describe(key, id.index);
    if (!plan.ShouldEvict(value)) return false;
    ++evictions_;
    if (value.tier == Tier::kPinned) ++pinned_losses_;
    return true;
  });
  // Evicted values stay visible until the compaction ends, so a check of the pinned values that
  // ran meanwhile has missed the loss. Counting once more makes that check run again.
  if (pinned_losses_ != losses) ++pinned_losses_;
  QS_RETURN_IF_ERROR(status);
  ++passes_;
  const auto left = static_cast<double>(database.engine().TableBytes(Column::kValues));
  if (kept > 0 && left > 0) disk_per_byte_ = left / kept;
  return true;
}

absl::Status Evictor::EvictAll() {
  evict_all_ = true;
  return eviction_.Run(MaintenanceMode::kDue);
}

absl::Status Evictor::SaveTracker(MaintenanceMode mode) {
  if (mode == MaintenanceMode::kPaced && !save_at_.passed()) return absl::OkStatus();
  const Deadline start = Deadline::Now();
  // Keys whose values are long gone would only take disk.
  const std::string saved = tracker_->Save(2 * values_held_);
  const uint64_t hash = Hash(saved);
  if (hash != saved_hash_) {
    QS_ASSIGN_OR_RETURN(const std::shared_ptr<Database> database, core_.db().Current());
    QS_RETURN_IF_ERROR(database->directory().SaveHint(tracker_path_, saved));
    saved_hash_ = hash;
  }
  save_at_ = Deadline::After(std::max(200 * start.elapsed(), absl::Seconds(5)));
  return absl::OkStatus();
}

}  // namespace qs::internal
