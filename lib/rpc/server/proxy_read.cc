#include "lib/rpc/server/proxy_read.h"

#include <utility>

#include "lib/db/pending_items.h"
#include "lib/db/read_path.h"
#include "lib/util/hash.h"
#include "lib/util/status.h"

namespace qs::internal {

absl::Status ProxyRead::Start(const std::string& key) {
  QS_RETURN_IF_ERROR(CheckAge(core_, options_));
  answer_.index = core_.index();
  std::string bytes;
  if (ValueId id; FindHot(core_, key, Hash(key), options_, Form::kStored, bytes, id)) {
    answer_.items.push_back({key, ToStoredEntry(std::move(bytes), id)});
    return absl::OkStatus();
  }
  ticket_ = core_.cache().ticket();
  QS_ASSIGN_OR_RETURN(database_, core_.db().Readable());
  QS_RETURN_IF_ERROR(Find(key, nullptr).status());
  StartFetch();
  return absl::OkStatus();
}

absl::Status ProxyRead::Start(std::span<const std::string* const> keys, Wanted wanted) {
  QS_RETURN_IF_ERROR(CheckAge(core_, options_));
  QS_ASSIGN_OR_RETURN(const std::shared_ptr<SharedView> shared, SharedView::Current(core_));
  QS_ASSIGN_OR_RETURN(const std::shared_ptr<View> view, shared->pinned().Use());
  database_ = view->database;
  ticket_ = shared->ticket();
  answer_.index = shared->point().index;
  for (const std::string* key : keys) {
    const uint64_t hash = Hash(*key);
    std::string bytes;
    ValueId id;
    const Recalled recalled =
        Recall(core_, shared->point(), *key, hash, Form::kStored, options_.fill_cache, bytes, id);
    bool exists = recalled == Recalled::kFound;
    if (recalled == Recalled::kUnknown) {
      QS_ASSIGN_OR_RETURN(exists, Find(*key, view.get()));
    } else if (exists) {
      NoteFound(core_, *key, hash, options_);
      QS_RETURN_IF_ERROR(size_.Add(id.length));
      answer_.items.push_back({*key, ToStoredEntry(std::move(bytes), id)});
    } else {
      answer_.items.push_back({*key, std::nullopt});
    }
    if (exists && wanted == Wanted::kUpToFirstFound) break;
  }
  StartFetch();
  return absl::OkStatus();
}

absl::StatusOr<bool> ProxyRead::Find(const std::string& key, const View* view) {
  const uint64_t hash = Hash(key);
  QS_ASSIGN_OR_RETURN(Lookup found, FindOnDisk(core_, *database_, view, key, hash, options_));
  QS_RETURN_IF_ERROR(size_.Add(found.id().value_or(ValueId()).length));
  QS_RETURN_IF_ERROR(CheckStillWanted());
  if (const ValueId* const id = found.reference(); id != nullptr) {
    missing_.push_back({answer_.items.size(), *id});
    answer_.items.push_back({key, std::nullopt});
    return true;
  }
  StoredItem& item = answer_.items.emplace_back(StoredItem{key, found.TakeEntry()});
  if (!item.entry) return false;
  QS_RETURN_IF_ERROR(
      Deliver(core_, key, hash, Form::kStored, options_.fill_cache, *ticket_, *item.entry));
  return true;
}

void ProxyRead::StartFetch() {
  if (missing_.empty()) return;
  std::vector<ValueRef> refs;
  refs.reserve(missing_.size());
  for (const auto& [position, id] : missing_) refs.push_back({answer_.items[position].key, id});
  core_.value_source()->Fetch(*database_, std::move(refs), FetchContext::Of(options_),
                              fetched_.Expect(missing_.size()));
}

absl::StatusOr<StoredItems> ProxyRead::Finish() {
  if (fetching()) {
    core_.counters().Increment(Counter::kMisses);
    return FetchTimeoutError(answer_.items[missing_.front().position].key);
  }
  std::vector<FetchResult> results = fetched_.Take();
  for (size_t i = 0; i < missing_.size(); ++i) {
    const auto& [position, id] = missing_[i];
    StoredItem& item = answer_.items[position];
    if (results[i].status.ok()) ReadMeter::ChargeAnswer(id.length);
    QS_RETURN_IF_ERROR(CheckStillWanted());
    QS_ASSIGN_OR_RETURN(item.entry, ReceiveFetched(core_, id, std::exchange(results[i], {})));
    QS_RETURN_IF_ERROR(Deliver(core_, item.key, Hash(item.key), Form::kStored, options_.fill_cache,
                               *ticket_, *item.entry));
  }
  return std::move(answer_);
}

}  // namespace qs::internal
