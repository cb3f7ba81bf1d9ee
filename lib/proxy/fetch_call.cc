#include "lib/proxy/fetch_call.h"

#include <algorithm>
#include <utility>

#include "lib/replication/historical_lookup.h"
#include "lib/util/read_meter.h"
#include "lib/util/status.h"
#include "qs/v1/replication.pb.h"

namespace qs::internal {

std::vector<FetchItem> ItemsOf(const Database& database, std::vector<ValueRef> refs) {
  const std::shared_ptr<const Lineage> lineage = database.lineage();
  std::vector<FetchItem> items;
  items.reserve(refs.size());
  for (ValueRef& ref : refs) {
    const uint64_t epoch = lineage->EpochAt(ref.id.index);
    items.push_back({std::move(ref), epoch});
  }
  return items;
}

absl::StatusOr<std::optional<std::string>> HeldValue(const Database& database,
                                                     const FetchItem& item) {
  const auto& [key, id] = item.ref;
  if (database.lineage()->EpochAt(id.index) != item.epoch) return std::nullopt;
  QS_ASSIGN_OR_RETURN(Lookup found, database.Resolve(key, {id, std::nullopt}, nullptr));
  if (found.value() == nullptr) return std::nullopt;
  return std::move(found.value()->bytes);
}

absl::StatusOr<std::vector<FetchItem>> ItemsOf(const v1::FetchRequest& request) {
  std::vector<FetchItem> items;
  uint64_t bytes = 0;
  for (const v1::FetchRequest::Version& version : request.versions()) {
    bytes += version.key().size() + version.length();
    QS_RETURN_IF_ERROR(CheckFetchSize(bytes));
    const ValueId id{version.index(), version.length(), version.checksum(),
                     version.zstd() ? Encoding::kZstd : Encoding::kRaw};
    items.push_back({{version.key(), id}, version.epoch()});
  }
  return items;
}

void AddRelayedValue(const FetchResult& result, v1::FetchReply& reply) {
  v1::FetchReply::Value& value = *reply.add_values();
  if (!result.status.ok()) return;
  ReadMeter::ChargeAnswer(result.bytes->size());
  value.set_data(*result.bytes);
}

FetchCall::FetchCall(uint64_t database_id, std::vector<FetchItem> items, FetchContext context)
    : database_id_(database_id),
      items_(std::move(items)),
      context_(std::move(context)),
      results_(items_.size(), {absl::UnavailableError("")}),
      missing_(items_.size()) {
  for (const FetchItem& item : items_) {
    newest_index_ = std::max(newest_index_, item.ref.id.index);
    bytes_ += item.ref.id.length;
  }
}

std::vector<size_t> FetchCall::FillRequest(bool to_relay, v1::FetchRequest& request) const {
  request.set_database(database_id_);
  request.set_to_relay(to_relay);
  request.set_no_cache(!context_.store);
  request.set_prefetch(context_.purpose == FetchContext::For::kPrefetch);
  if (!context_.traceparent.empty()) request.set_traceparent(context_.traceparent);
  std::vector<size_t> asked;
  for (size_t i = 0; i < items_.size(); ++i) {
    if (results_[i].bytes != nullptr) continue;
    const auto& [key, id] = items_[i].ref;
    v1::FetchRequest::Version& version = *request.add_versions();
    version.set_key(key);
    version.set_index(id.index);
    version.set_epoch(items_[i].epoch);
    version.set_length(id.length);
    version.set_checksum(id.checksum);
    version.set_zstd(id.encoding == Encoding::kZstd);
    asked.push_back(i);
  }
  return asked;
}

absl::StatusOr<FetchCall::Outcome> FetchCall::Take(const std::vector<size_t>& asked,
                                                   v1::FetchReply& reply, const std::string& peer,
                                                   bool relay) {
  if (static_cast<size_t>(reply.values_size()) != asked.size()) {
    return absl::DataLossError("the reply has the wrong number of values");
  }
  Outcome outcome = Outcome::kLacking;
  for (size_t i = 0; i < asked.size(); ++i) {
    v1::FetchReply::Value& value = *reply.mutable_values(static_cast<int>(i));
    const ValueId& id = items_[asked[i]].ref.id;
    FetchResult& result = results_[asked[i]];
    if (result.bytes != nullptr) continue;
    if (value.has_data()) {
      if (!id.Matches(value.data())) return absl::DataLossError("a value fails its checksum");
      result = {absl::OkStatus(), std::make_shared<std::string>(std::move(*value.mutable_data()))};
      --missing_;
    } else if (relay) {
      result.status = absl::UnavailableError(peer + " could not get it");
    } else if (id.index > reply.index()) {
      outcome = Outcome::kBehind;
      result.status = absl::UnavailableError(
          fmt::format("{} is only at index {}, before {}", peer, reply.index(), id.index));
    } else {
      result.status = absl::OutOfRangeError(fmt::format(
          "index {} is too old: {} {}", id.index, peer,
          value.other_history() ? "has another history" : "no longer has that version"));
    }
  }
  return outcome;
}

void FetchCall::NoteFailure(const absl::Status& why) {
  // The reader sees wrong data and a timeout as such, and any other failure as an outage.
  const bool plain = absl::IsDataLoss(why) || absl::IsDeadlineExceeded(why);
  for (FetchResult& result : results_) {
    if (result.bytes == nullptr && !absl::IsOutOfRange(result.status)) {
      result.status = plain ? why : absl::UnavailableError(why.message());
    }
  }
}

std::vector<FetchResult> FetchCall::TakeResults() {
  for (size_t i = 0; i < items_.size(); ++i) {
    FetchResult& result = results_[i];
    if (result.bytes != nullptr) continue;
    result.status = Annotate(result.status, "cannot fetch " + Quote(items_[i].ref.key));
  }
  return std::move(results_);
}

}  // namespace qs::internal
