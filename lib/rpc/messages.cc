#include "lib/rpc/messages.h"

#include <algorithm>
#include <iterator>
#include <span>
#include <tuple>
#include <utility>

#include "lib/replication/age_field.h"
#include "lib/replication/tree_message.h"
#include "lib/util/status.h"

namespace qs::internal {
namespace {

void ToMessage(Entry entry, v1::Value& message) {
  message.set_index(entry.index);
  message.set_length(entry.value.size());
  message.set_data(std::move(entry.value));
}

}  // namespace

void ToMessage(const ReadOptions& options, v1::ReadOptions& message) {
  message.set_timeout_micros(absl::ToInt64Microseconds(options.timeout));
  if (options.max_age != absl::InfiniteDuration()) {
    message.set_max_age_micros(absl::ToInt64Microseconds(options.max_age));
  }
  message.set_fill_cache(options.fill_cache);
  message.set_accept_zstd(true);
  if (!options.traceparent.empty()) message.set_traceparent(std::string(options.traceparent));
}

ReadOptions FromMessage(const v1::ReadOptions& message, ReadOptions defaults) {
  if (message.has_timeout_micros()) defaults.timeout = absl::Microseconds(message.timeout_micros());
  if (message.has_max_age_micros()) defaults.max_age = absl::Microseconds(message.max_age_micros());
  if (message.has_fill_cache()) defaults.fill_cache = message.fill_cache();
  if (!message.traceparent().empty()) defaults.traceparent = message.traceparent();
  return defaults;
}

v1::ScanRequest ToMessage(const ScanOptions& options) {
  v1::ScanRequest message;
  message.set_prefix(options.prefix);
  message.set_begin(options.begin);
  message.set_end(options.end);
  message.set_limit(options.limit);
  message.set_keys_only(options.keys_only);
  message.set_reverse(options.reverse);
  ToMessage(options.read, *message.mutable_options());
  return message;
}

ScanOptions FromMessage(const v1::ScanRequest& message, const ReadOptions& read) {
  return {.prefix = message.prefix(),
          .begin = message.begin(),
          .end = message.end(),
          .limit = message.limit(),
          .keys_only = message.keys_only(),
          .read = read,
          .reverse = message.reverse()};
}

absl::Status ToMessage(StoredEntry entry, bool accept_zstd, v1::Value& message) {
  message.set_checksum(entry.checksum);
  message.set_fetched(entry.fetched);
  if (entry.encoding == Encoding::kZstd && accept_zstd) {
    message.set_zstd(true);
    message.set_index(entry.index);
    message.set_length(entry.length);
    message.set_data(std::move(entry.bytes));
    return absl::OkStatus();
  }
  QS_ASSIGN_OR_RETURN(Entry decoded, Decode(std::move(entry)));
  ToMessage(std::move(decoded), message);
  return absl::OkStatus();
}

absl::Status ToMessage(std::vector<StoredItem> items, bool accept_zstd, ItemList& message) {
  for (StoredItem& item : items) {
    v1::Item& added = *message.Add();
    added.set_key(std::move(item.key));
    if (!item.entry) continue;
    QS_RETURN_IF_ERROR(ToMessage(*std::move(item.entry), accept_zstd, *added.mutable_value()));
    added.mutable_value()->set_expires_micros(item.expires_micros);
  }
  return absl::OkStatus();
}

StoredEntry FromMessage(v1::Value& message) {
  return {std::move(*message.mutable_data()),
          message.index(),
          message.zstd() ? Encoding::kZstd : Encoding::kRaw,
          message.length(),
          message.checksum(),
          message.fetched()};
}

std::vector<StoredItem> FromMessage(ItemList& message) {
  std::vector<StoredItem> items;
  items.reserve(message.size());
  for (v1::Item& item : message) {
    items.push_back({std::move(*item.mutable_key()), std::nullopt, item.value().expires_micros()});
    if (item.has_value()) items.back().entry = FromMessage(*item.mutable_value());
  }
  return items;
}

void ToMessage(const Cursor& cursor, v1::Cursor& message) {
  message.set_generation(cursor.generation);
  message.set_index(cursor.index);
  message.set_epoch(cursor.epoch);
}

Cursor FromMessage(const v1::Cursor& message) {
  return {message.generation(), message.index(), message.epoch()};
}

// The message's kinds are the library's, in the same order, after PROGRESS.
v1::WatchEvent::Kind ToMessage(WatchEvent::Kind kind) {
  return static_cast<v1::WatchEvent::Kind>(v1::WatchEvent::RESET + static_cast<int>(kind));
}

std::optional<WatchEvent::Kind> FromMessage(v1::WatchEvent::Kind kind) {
  if (kind < v1::WatchEvent::RESET || kind > v1::WatchEvent::BATCH) return std::nullopt;
  return static_cast<WatchEvent::Kind>(kind - v1::WatchEvent::RESET);
}

absl::StatusOr<grpc::ByteBuffer> Serialize(v1::WatchEvent event, std::vector<StoredItem> changes,
                                           bool accept_zstd) {
  constexpr size_t kPartItems = 1024;
  // Protobuf parses concatenated messages as one message, with their repeated fields joined.
  std::vector<grpc::Slice> parts;
  size_t done = 0;
  do {
    const auto items =
        std::span(changes).subspan(done, std::min(kPartItems, changes.size() - done));
    done += items.size();
    QS_RETURN_IF_ERROR(
        ToMessage({std::make_move_iterator(items.begin()), std::make_move_iterator(items.end())},
                  accept_zstd, *event.mutable_changes()));
    const grpc::Slice& part = parts.emplace_back(event.ByteSizeLong());
    std::ignore = event.SerializeWithCachedSizesToArray(const_cast<uint8_t*>(part.begin()));
    event = {};
  } while (done < changes.size());
  return grpc::ByteBuffer(parts.data(), parts.size());
}

void ToMessage(Difference difference, v1::Difference& message) {
  message.set_key(std::move(difference.key));
  if (difference.before) ToMessage(*std::move(difference.before), *message.mutable_before());
  if (difference.after) ToMessage(*std::move(difference.after), *message.mutable_after());
}

Difference FromMessage(v1::Difference& message) {
  const auto take = [](v1::Value& value) {
    return Entry{std::move(*value.mutable_data()), value.index()};
  };
  Difference difference{std::move(*message.mutable_key()), {}, {}};
  if (message.has_before()) difference.before = take(*message.mutable_before());
  if (message.has_after()) difference.after = take(*message.mutable_after());
  return difference;
}

void ToMessages(const Batch& batch, const v1::Ticket& ticket,
                absl::FunctionRef<bool(const v1::WriteRequest&)> send) {
  constexpr size_t kMessageBytes = size_t{1} << 20;
  constexpr size_t kItemOverhead = 16;
  v1::WriteRequest message;
  if (ticket.nonce() != 0) *message.mutable_ticket() = ticket;
  if (!batch.message().empty()) message.set_message(batch.message());
  size_t bytes = 0;
  // Sends a full message only when there is more to add, so that one item is always one message.
  const auto make_room = [&](size_t item_bytes) {
    const bool full = bytes >= kMessageBytes;
    bytes = (full ? 0 : bytes) + item_bytes + kItemOverhead;
    if (!full) return true;
    message.set_more(true);
    return send(std::exchange(message, {}));
  };
  const auto add_condition = [&](const std::string& key, Index index, bool prefix) {
    if (!make_room(key.size())) return false;
    v1::WriteRequest::Condition& condition = *message.add_conditions();
    condition.set_key(key);
    condition.set_index(index);
    condition.set_prefix(prefix);
    return true;
  };
  for (const auto& [key, index] : batch.conditions()) {
    if (!add_condition(key, index, /*prefix=*/false)) return;
  }
  for (const auto& [prefix, since] : batch.prefix_conditions()) {
    if (!add_condition(prefix, since, /*prefix=*/true)) return;
  }
  const absl::Status sent = VisitChanges(batch, [&](const BatchChange& change) {
    if (!make_room(change.key.size() + change.value.value_or("").size())) {
      return absl::CancelledError();
    }
    v1::WriteRequest::Operation& operation = *message.add_operations();
    operation.set_key(change.key.data(), change.key.size());
    if (change.value) operation.set_value(change.value->data(), change.value->size());
    if (change.ttl != absl::InfiniteDuration()) {
      operation.set_ttl_micros(std::max<int64_t>(absl::ToInt64Microseconds(change.ttl), 1));
    }
    operation.set_prefix(change.prefix);
    return absl::OkStatus();
  });
  if (sent.ok()) send(message);
}

absl::Status FromMessage(const v1::WriteRequest& message, PreparedBatch& batch) {
  if (!message.message().empty()) QS_RETURN_IF_ERROR(batch.SetMessage(message.message()));
  for (const v1::WriteRequest::Condition& condition : message.conditions()) {
    QS_RETURN_IF_ERROR(condition.prefix()
                           ? batch.RequireUnchanged(condition.key(), condition.index())
                           : batch.Require(condition.key(), condition.index()));
  }
  for (const v1::WriteRequest::Operation& operation : message.operations()) {
    BatchChange change{.key = operation.key(), .prefix = operation.prefix()};
    if (operation.has_value()) change.value = operation.value();
    if (operation.ttl_micros() != 0) change.ttl = absl::Microseconds(operation.ttl_micros());
    QS_RETURN_IF_ERROR(batch.Add(change));
  }
  return absl::OkStatus();
}

v1::ListWritesRequest ToMessage(const WriteQuery& query) {
  v1::ListWritesRequest message;
  message.set_prefix(query.prefix);
  if (query.author) message.set_author(*query.author);
  if (query.since != absl::InfinitePast()) {
    // Writes are dated in whole microseconds, so rounding up selects the same ones.
    const absl::Duration since = query.since - absl::UnixEpoch();
    message.set_since_micros(absl::ToInt64Microseconds(absl::Ceil(since, absl::Microseconds(1))));
  }
  if (query.until != absl::InfiniteFuture()) {
    message.set_until_micros(absl::ToUnixMicros(query.until));
  }
  message.set_first(query.first);
  if (query.last != UINT64_MAX) message.set_last(query.last);
  message.set_limit(query.limit);
  message.set_max_keys(query.max_keys);
  return message;
}

WriteQuery FromMessage(const v1::ListWritesRequest& message) {
  WriteQuery query{.prefix = message.prefix(),
                   .first = message.first(),
                   .limit = message.limit(),
                   .max_keys = message.max_keys()};
  if (message.has_author()) query.author = message.author();
  if (message.has_since_micros()) query.since = absl::FromUnixMicros(message.since_micros());
  if (message.has_until_micros()) query.until = absl::FromUnixMicros(message.until_micros());
  if (message.has_last()) query.last = message.last();
  return query;
}

void ToMessage(WriteList list, v1::ListWritesReply& message) {
  message.set_first_index(list.first_index);
  if (list.starts_after != absl::InfiniteFuture()) {
    message.set_starts_after_micros(absl::ToUnixMicros(list.starts_after));
  }
  for (WriteRecord& write : list.writes) {
    v1::ListWritesReply::Write& added = *message.add_writes();
    added.set_index(write.index);
    added.set_time_micros(absl::ToUnixMicros(write.time));
    added.set_author(std::move(write.author));
    added.set_message(std::move(write.message));
    added.set_puts(write.puts);
    added.set_deletes(write.deletes);
    for (std::string& key : write.keys) added.add_keys(std::move(key));
  }
}

WriteList FromMessage(v1::ListWritesReply& message) {
  WriteList list{{}, message.first_index()};
  if (message.has_starts_after_micros()) {
    list.starts_after = absl::FromUnixMicros(message.starts_after_micros());
  }
  list.writes.reserve(message.writes_size());
  for (v1::ListWritesReply::Write& write : *message.mutable_writes()) {
    list.writes.push_back({write.index(),
                           absl::FromUnixMicros(write.time_micros()),
                           std::move(*write.mutable_author()),
                           std::move(*write.mutable_message()),
                           write.puts(),
                           write.deletes(),
                           {std::make_move_iterator(write.mutable_keys()->begin()),
                            std::make_move_iterator(write.mutable_keys()->end())}});
  }
  return list;
}

void ToMessage(const NodeStats& stats, v1::StatsReply& message) {
  const Position& position = stats.position;
  message.set_role(static_cast<v1::StatsReply::Role>(position.role));
  message.set_ready(position.ready);
  message.set_generation(position.generation);
  message.set_generation_id(position.generation_id);
  message.set_index(position.index);
  SetAge(message, position.age);
  message.set_database_id(stats.database_id);
  message.set_upstream(stats.upstream);
  message.set_upstream_error(stats.upstream_error);
  message.set_storage_error(stats.storage_error);
  message.set_damage(stats.damage);
  for (const ReplicaHealth& health : stats.replicas) {
    v1::StatsReply::Replica& replica = *message.add_replicas();
    replica.set_address(health.address);
    replica.set_healthy(health.healthy);
    replica.set_index(health.index);
    replica.set_latency_micros(absl::ToInt64Microseconds(health.latency));
    replica.set_calls(health.calls);
    replica.set_errors(health.errors);
    replica.set_last_error(health.last_error);
    replica.set_relay(health.relay);
    replica.set_remote(health.remote);
    replica.set_round_trip_micros(absl::ToInt64Microseconds(health.round_trip));
  }
  ToMessage(stats.tree, *message.mutable_tree());
  for (const StatField& field : StatFields()) {
    (*message.mutable_numbers())[std::string(field.name)] = stats.*field.member;
  }
}

NodeStats FromMessage(const v1::StatsReply& message) {
  NodeStats stats;
  stats.position = {static_cast<Role>(message.role()), message.ready(), message.generation(),
                    message.index()};
  stats.position.age = AgeOf(message);
  stats.position.generation_id = message.generation_id();
  stats.database_id = message.database_id();
  stats.upstream = message.upstream();
  stats.tree = FromMessage(message.tree());
  stats.upstream_error = message.upstream_error();
  stats.storage_error = message.storage_error();
  stats.damage = message.damage();
  stats.position.damaged = !stats.damage.empty();
  for (const v1::StatsReply::Replica& replica : message.replicas()) {
    stats.replicas.push_back({replica.address(), replica.healthy(), replica.index(),
                              absl::Microseconds(replica.latency_micros()), replica.calls(),
                              replica.errors(), replica.last_error(), replica.relay(),
                              replica.remote(), absl::Microseconds(replica.round_trip_micros())});
  }
  for (const StatField& field : StatFields()) {
    const auto found = message.numbers().find(std::string(field.name));
    if (found != message.numbers().end()) stats.*field.member = found->second;
  }
  return stats;
}

}  // namespace qs::internal
