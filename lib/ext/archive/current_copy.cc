#include "lib/ext/archive/current_copy.h"

#include <utility>

#include "lib/util/files.h"
#include "lib/util/hash.h"
#include "lib/util/status.h"

namespace qs::internal {
namespace {

absl::Duration Uptime() { return Runtime::System().Uptime(); }

}  // namespace

CurrentCopy::CurrentCopy(std::shared_ptr<Bucket> bucket, std::string folder, std::string name,
                         absl::Duration interval, std::function<void(const absl::Status&)> on_poll)
    : bucket_(std::move(bucket)),
      folder_(std::move(folder)),
      name_(std::move(name)),
      poll_(Runtime::System(), interval,
            [this, on_poll = std::move(on_poll)] { on_poll(Refresh()); }) {
  const std::string bytes = ReadSaved();
  if (const absl::StatusOr<Manifest> manifest = Manifest::Unseal(bytes); manifest.ok()) {
    copy_ = {bytes, *manifest, -absl::InfiniteDuration(), Uptime()};
  }
  poll_.Request();
}

CurrentCopy::~CurrentCopy() {
  cancellation_.Cancel();
  poll_.Stop();
  ReleaseLongPolls();
  guard_.Close();
}

absl::Status CurrentCopy::Refresh() {
  const absl::Duration asked_at = Uptime();
  const absl::StatusOr<Bucket::Object> object =
      bucket_->Get(kCurrent, std::nullopt, {cancellation_, 1});
  QS_RETURN_IF_ERROR(object.status());
  QS_ASSIGN_OR_RETURN(const Manifest manifest, Manifest::Unseal(object->bytes));
  const absl::Duration written_after = Uptime() - object->unchanged_at_most;
  bool changed = true;
  {
    MutexLock lock(mu_);
    // Another id means that the archive was deleted and begun anew.
    if (copy_ && copy_->manifest.lineage.database == manifest.lineage.database) {
      const Manifest& held = copy_->manifest;
      if (manifest.order() < held.order()) {
        return absl::FailedPreconditionError("the bucket's CURRENT has moved back");
      }
      changed = copy_->bytes != object->bytes;
    }
  }
  // Saves the copy before serving it, so that a restart never goes back to an older one. It is
  // served even if saving fails. Comparing with the file itself also repairs a damaged file.
  absl::Status saved =
      ReadSaved() == object->bytes ? absl::OkStatus() : ReplaceFile(folder_, name_, object->bytes);
  {
    MutexLock lock(mu_);
    copy_ = {object->bytes, manifest, asked_at, written_after};
  }
  if (changed) Finish(std::nullopt);
  return saved;
}

std::string CurrentCopy::ReadSaved() const {
  return ReadFilePrefix(folder_ + name_, uint64_t{16} << 20).value_or("");
}

absl::StatusOr<ArchiveCache::Current> CurrentCopy::Answer() const {
  if (!copy_) return absl::NotFoundError("the cache has not read this database's CURRENT yet");
  const absl::Duration now = Uptime();
  return ArchiveCache::Current{copy_->bytes, Hash(copy_->bytes) | 1, now - copy_->confirmed_at,
                               now - copy_->written_after};
}

void CurrentCopy::Get(uint64_t known, absl::Duration wait, Done done) {
  absl::StatusOr<ArchiveCache::Current> answer;
  {
    MutexLock lock(mu_);
    answer = Answer();
    if (!released_ && wait > absl::ZeroDuration() && (!answer.ok() || answer->version == known)) {
      const uint64_t id = ++last_id_;
      long_polls_[id] = {
          std::move(done),
          Runtime::System().RunAt(Deadline::After(wait), guard_.Wrap([this, id] { Finish(id); }))};
      return;
    }
  }
  done(std::move(answer));
}

void CurrentCopy::Finish(std::optional<uint64_t> id) {
  std::map<uint64_t, LongPoll> finished;
  absl::StatusOr<ArchiveCache::Current> answer;
  {
    MutexLock lock(mu_);
    answer = Answer();
    if (id) {
      finished.insert(long_polls_.extract(*id));
    } else {
      finished.swap(long_polls_);
    }
  }
  for (const auto& [unused, poll] : finished) {
    Runtime::System().CancelTimer(poll.timer);
    poll.done(answer);
  }
}

void CurrentCopy::ReleaseLongPolls() {
  {
    MutexLock lock(mu_);
    released_ = true;
  }
  Finish(std::nullopt);
}

size_t CurrentCopy::long_polls() const {
  MutexLock lock(mu_);
  return long_polls_.size();
}

}  // namespace qs::internal
