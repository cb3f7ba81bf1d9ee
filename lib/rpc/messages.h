// Between the library's types and the messages of data.proto.
#pragma once

#include <grpcpp/support/byte_buffer.h>

#include <optional>
#include <vector>

#include "absl/functional/function_ref.h"
#include "lib/db/prepared_batch.h"
#include "lib/db/stored.h"
#include "qs/batch.h"
#include "qs/history.h"
#include "qs/stats.h"
#include "qs/v1/data.pb.h"

namespace qs::internal {

using ItemList = google::protobuf::RepeatedPtrField<v1::Item>;

void ToMessage(const ReadOptions& options, v1::ReadOptions& message);
// The result's traceparent points into the message.
ReadOptions FromMessage(const v1::ReadOptions& message, ReadOptions defaults = {});

// Leaves `snapshot` unset.
v1::ScanRequest ToMessage(const ScanOptions& options);
ScanOptions FromMessage(const v1::ScanRequest& message, const ReadOptions& read);

// Decompresses the values unless the receiver accepts zstd.
absl::Status ToMessage(StoredEntry entry, bool accept_zstd, v1::Value& message);
absl::Status ToMessage(std::vector<StoredItem> items, bool accept_zstd, ItemList& message);
// Takes the bytes out of the message.
StoredEntry FromMessage(v1::Value& message);
std::vector<StoredItem> FromMessage(ItemList& message);

void ToMessage(const Cursor& cursor, v1::Cursor& message);
Cursor FromMessage(const v1::Cursor& message);

v1::WatchEvent::Kind ToMessage(WatchEvent::Kind kind);
// The bytes of `event` with `changes` added. They are encoded a few at a time, since a small change
// takes ten times as much memory as a Protobuf object as it does on the wire.
absl::StatusOr<grpc::ByteBuffer> Serialize(v1::WatchEvent event, std::vector<StoredItem> changes,
                                           bool accept_zstd);
// None for a kind that only moves the cursor.
std::optional<WatchEvent::Kind> FromMessage(v1::WatchEvent::Kind kind);

void ToMessage(Difference difference, v1::Difference& message);
Difference FromMessage(v1::Difference& message);

// Passes the batch to `send` in messages of about 1 MiB, and stops if that returns false. All but
// the last have `more` set. The batch must be valid. Its author is not sent.
void ToMessages(const Batch& batch, const v1::Ticket& ticket,
                absl::FunctionRef<bool(const v1::WriteRequest&)> send);
// Adds one of those messages to `batch`. After the last, call the batch's Authorize.
absl::Status FromMessage(const v1::WriteRequest& message, PreparedBatch& batch);

v1::ListWritesRequest ToMessage(const WriteQuery& query);
WriteQuery FromMessage(const v1::ListWritesRequest& message);
void ToMessage(WriteList list, v1::ListWritesReply& message);
WriteList FromMessage(v1::ListWritesReply& message);

void ToMessage(const NodeStats& stats, v1::StatsReply& message);
NodeStats FromMessage(const v1::StatsReply& message);

}  // namespace qs::internal
