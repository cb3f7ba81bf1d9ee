#include "lib/rpc/messages.h"

#include <algorithm>
#include <iterator>
#include <span>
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
    items.push_back({std::move(*item.mutable_key()), std::nullopt});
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
    event.SerializeWithCachedSizesToArray(const_cast<uint8_t*>(part.begin()));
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
