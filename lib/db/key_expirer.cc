#include "lib/db/key_expirer.h"

#include <algorithm>
#include <utility>

#include "lib/storage/expiry_index.h"
#include "lib/util/status.h"
#include "lib/util/test_point.h"

namespace qs::internal {
namespace {

// Other writes wait for one such write at most.
constexpr size_t kKeysPerWrite = 8192;
// Keys that fall due soon after a write wait for this long, so that they share the next.
constexpr absl::Duration kPause = absl::Milliseconds(100);
// Timers do not follow the wall clock when that is set, so a long wait looks at it this often.
constexpr absl::Duration kClockCheckPeriod = absl::Milliseconds(500);

}  // namespace

void KeyExpirer::Start() {
  on_change_.emplace(core_.notifier(), CommitNotifier::kChange | CommitNotifier::kReady,
                     [this] { OnChange(); });
  // A root that was down deletes what is overdue before it is read, unless that is a great deal.
  // This also gives a process that opens it for one command the same outcome every time.
  if (core_.sole_root() && ExpireSome().value_or(true)) due_micros_ = 0;
  if (!Leads()) return;
  if (serial_ == 0) return Request();
  MutexLock lock(mu_);
  if (!running_) Schedule();
}

void KeyExpirer::Stop() {
  on_change_.reset();
  {
    MutexLock lock(mu_);
    stopped_ = true;
    core_.runtime().CancelTimer(timer_);
  }
  guard_.Close();
}

bool KeyExpirer::Leads() const {
  return core_.role() == Role::kRoot && core_.deposed_by() == 0 && core_.ready() &&
         !core_.options().read_only && !core_.closed();
}

void KeyExpirer::OnChange() {
  if (!Leads()) return;
  const absl::StatusOr<std::shared_ptr<Database>> database = core_.db().Current();
  if (!database.ok()) return;
  if ((*database)->serial() != serial_ || (*database)->new_expiry() < due_micros_) Request();
}

void KeyExpirer::Request() {
  MutexLock lock(mu_);
  requested_ = true;
  if (stopped_ || std::exchange(running_, true)) return;
  core_.runtime().CancelTimer(timer_);
  core_.runtime().RunSoon(Pool::kBackground, guard_.Wrap([this] { Run(); }));
}

void KeyExpirer::Schedule() {
  core_.runtime().CancelTimer(timer_);
  if (stopped_ || due_micros_ == Expiry::kNever) return;
  const absl::Duration wait = absl::FromUnixMicros(due_micros_) - core_.runtime().Wall();
  timer_ = core_.runtime().RunAt(Deadline::After(std::clamp(wait, kPause, kClockCheckPeriod)),
                                 guard_.Wrap([this] {
                                   if (absl::FromUnixMicros(due_micros_) <= core_.runtime().Wall())
                                     return Request();
                                   MutexLock lock(mu_);
                                   if (!running_) Schedule();
                                 }));
}

void KeyExpirer::Run() {
  while (true) {
    {
      MutexLock lock(mu_);
      if (!std::exchange(requested_, false)) {
        running_ = false;
        return Schedule();
      }
    }
    const absl::Status status = Work(MaintenanceMode::kPaced);
    if (failures_.IsNew(status) && !status.ok() && !absl::IsCancelled(status)) {
      core_.Log(LogLevel::kWarning, Message(Annotate(status, "deleting expired keys")));
    }
  }
}

absl::Status KeyExpirer::Work(MaintenanceMode mode) {
  absl::StatusOr<bool> more = true;
  while (more.ok() && *more) more = ExpireSome();
  if (!more.ok()) due_micros_ = absl::ToUnixMicros(core_.runtime().Wall() + kClockCheckPeriod);
  if (mode != MaintenanceMode::kPaced) {
    MutexLock lock(mu_);
    if (!running_) Schedule();
  }
  return more.status();
}

absl::StatusOr<bool> KeyExpirer::ExpireSome() {
  MutexLock lock(work_mu_);
  // Until the index has been read, any new expiry asks for another run.
  due_micros_ = Expiry::kNever;
  if (!Leads()) {
    serial_ = 0;
    // A promote that came just now may have seen the old serial, and asked for no run.
    return Leads();
  }
  QS_ASSIGN_OR_RETURN(std::shared_ptr<Database> database, core_.db().Current());
  if (serial_.exchange(database->serial()) != database->serial()) floor_ = Expiry::kBegin;
  floor_ = std::min(floor_, Expiry{database->TakeNewExpiry(), ""}.Key());

  const int64_t now = absl::ToUnixMicros(core_.runtime().Wall());
  PreparedBatch batch = writer_.NewBatch();
  std::string rest(Expiry::kEnd);  // The first entry that is not in the batch.
  int64_t next_due = Expiry::kNever;
  {
    Engine::Iterator it =
        database->engine().NewIterator(Column::kMeta, nullptr, /*bulk=*/false, Expiry::kEnd);
    it.Seek(floor_);
    if (it.valid()) floor_ = it.key();
    for (; it.valid(); it.Next()) {
      const Expiry expiry = Expiry::OfKey(it.key());
      if (expiry.unix_micros > now || batch.mutations() == kKeysPerWrite) {
        rest = it.key();
        next_due = expiry.unix_micros;
        break;
      }
      QS_RETURN_IF_ERROR(batch.Add(expiry.key, std::nullopt));
    }
    QS_RETURN_IF_ERROR(it.status());
  }
  database.reset();  // A resync may replace it while the write waits.

  if (batch.mutations() > 0) {
    QS_TEST_POINT("expired keys are about to be deleted");
    const size_t keys = batch.mutations();
    const uint64_t expired_before = writer_.keys_expired();
    batch.OnlyIfExpiredBy(now);
    QS_RETURN_IF_ERROR(batch.SetAuthor(kExpiryAuthor));
    QS_RETURN_IF_ERROR(batch.SetMessage(kExpiryMessage));
    const absl::Status status = writer_.Write(std::move(batch), {}).status();
    // It is refused if other writes have dealt with all of the keys.
    if (!absl::IsAborted(status)) QS_RETURN_IF_ERROR(status);
    // A write of large values leaves some keys to the next.
    if (status.ok() && writer_.keys_expired() - expired_before < keys) return true;
  }
  floor_ = std::move(rest);
  due_micros_ = next_due;
  return next_due <= now;
}

}  // namespace qs::internal
